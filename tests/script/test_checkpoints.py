import pytest

from trainshed_core.events import Media
from trainshed_core.protocol import Progress, Suspend, Suspended

COUNTING = """
    import os, trainshed
    from torch.utils.tensorboard import SummaryWriter
    rank, writer = os.environ["RANK"], SummaryWriter()
    start = int((folder / "next").read_text()) if (folder := trainshed.restored()) else 0
    for iteration in range(start, 25):
        trainshed.log("logged", iteration, iteration=iteration)
        trainshed.log_text("said", "a")
        print("printed", iteration)
        if rank == "0":
            writer.add_scalar("written", iteration, iteration)
        if trainshed.checkpoint_due():
            with trainshed.checkpoint(iteration) as folder:
                (folder / "next").write_text(str(iteration + 1))
                (folder / "ranks").mkdir()
                (folder / "ranks" / rank).write_text(rank)
"""
OPTIONS = {
    "script": {"metrics": {"printed": r"printed (\d+)"}},
    "config": {"checkpoints": {"every_iterations": 10}},
}


def test_a_checkpoint_holds_every_ranks_files_and_exactly_the_events_before_it(run):
    result = run(COUNTING, 2, **OPTIONS).finished()
    assert [saved.iteration for saved in result.checkpoints] == [9, 19]
    for saved in result.checkpoints:
        done = saved.iteration + 1
        assert [(part.events, part.media) for part in saved.parts] == [
            (3 * done, done),
            (2 * done, done),
        ]
        assert max(e.at.iteration for e in result.events_of(0)[: 3 * done]) == saved.iteration
        names = [file.name for part in saved.parts for file in part.files]
        assert [name for name in names if name[0] != "."] == ["next", "ranks/0", "ranks/1"]
    assert result.of(Progress)[-1].suspendable


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_resumed_script_goes_on_counting_on_any_number_of_ranks(run, ranks):
    first = run(COUNTING, 2, **OPTIONS).finished().checkpoints[0]
    result = run(COUNTING, ranks, resume_from=first, **OPTIONS).finished()
    printed = [(e.at.iteration, e.value) for e in result.events("printed")]
    assert printed == [(n, n) for n in range(10, 25) for _ in range(ranks)]
    assert [saved.iteration for saved in result.checkpoints] == [19]


def test_all_ranks_stop_after_the_same_checkpoint_whatever_the_script_catches(run):
    source = """
        import itertools, trainshed
        for iteration in itertools.count():
            try:
                if trainshed.checkpoint_due():
                    with trainshed.checkpoint(iteration):
                        pass
                    trainshed.log("went on", 1)
            except BaseException:
                trainshed.log("went on", 1)
    """
    result = run(source, 2, commands={2: Suspend()})
    assert result.outcomes == [Suspended(), Suspended()]
    assert len(result.checkpoints) == 1
    assert not result.events("went on")


def test_each_validation_of_the_best_metric_is_kept_and_compared_over_all_ranks(run):
    source = """
        import os, trainshed
        rank = int(os.environ["RANK"])
        for iteration, score in enumerate([1, None, 5, 3]):
            if score:
                where = dict(iteration=iteration, operation="validation")
                trainshed.log("score", score + 4 * rank, weight=3 - 2 * rank, **where)
            if trainshed.checkpoint_due():
                with trainshed.checkpoint(iteration):
                    pass
    """
    config = {"checkpoints": {"best": {"metric": "score", "mode": "max"}}}
    parts = [saved.parts[0] for saved in run(source, 2, config=config).finished().checkpoints]
    assert [(part.at.iteration, part.metrics["score"], part.best) for part in parts] == [
        (0, 2, True),
        (2, 6, True),
        (3, 4, False),
    ]


def test_a_block_that_raises_leaves_no_checkpoint(run):
    result = run("import trainshed\nwith trainshed.checkpoint(0): 1 / 0")
    assert "ZeroDivisionError" in result.failure.message
    assert not result.checkpoints


def test_a_block_that_only_rank_0_enters_is_an_error_and_no_hang(run):
    source = """
        import os, trainshed, trainshed.script.peers
        trainshed.script.peers.ROLL_CALL_SECONDS = 0
        if os.environ["RANK"] == "1":
            raise SystemExit(1)
        with trainshed.checkpoint(0):
            pass
    """
    assert "put `if rank == 0:` inside the block" in run(source, 2).outcomes[0].message


def test_an_iteration_that_goes_back_is_refused(run):
    source = "import trainshed\nfor n in (5, 2):\n    with trainshed.checkpoint(n): pass"
    assert "the last checkpoint was of iteration 5" in run(source).failure.message


def test_a_rank_with_more_batches_than_rank_0_finishes(run):
    source = """
        import os, trainshed
        for _ in range(40 if os.environ["RANK"] == "1" else 1):
            assert not trainshed.checkpoint_due()
    """
    run(source, 2).finished()


def test_a_block_that_rank_0_never_enters_is_an_error_and_no_hang(run):
    source = """
        import os, trainshed
        if os.environ["RANK"] == "1":
            try:
                trainshed.checkpoint(0).__enter__()
            except Exception as error:
                trainshed.log_text("error", str(error))
    """
    [said] = run(source, 2).finished().of(Media, 1)
    assert said.data.startswith(b"rank 0 has ended, and has not entered")


def test_all_ranks_stop_though_only_rank_0_asks(run):
    source = """
        import os, time, trainshed
        while os.environ["RANK"] == "0" and not trainshed.checkpoint_due():
            time.sleep(0.001)
        with trainshed.checkpoint(0):
            pass
    """
    assert run(source, 2, commands={0: Suspend()}).outcomes == [Suspended(), Suspended()]
