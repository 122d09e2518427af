"""Series from printed lines and from TensorBoard's files."""

import math

import pytest

from trainshed.script.printed import PrintedSeries
from trainshed.script.state import Clock
from trainshed_core.config.script import Script
from trainshed_core.events import Media
from trainshed_core.protocol import Progress


def read(metrics, *chunks):
    printed = PrintedSeries(Script(path="train.py", metrics=metrics), 0, Clock())
    return [(n, at.iteration, v) for chunk in chunks for n, v, at in printed.feed(chunk.encode())]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("0.53,", 0.53),
        ("-1e-3", -0.001),
        ("tensor(2.5,", 2.5),
        ("1,024.5", 1024.5),
        ("\x1b[1m3\x1b[0m", 3),
        ("-inf", -math.inf),
        ("97.5%", 97.5),
    ],
)
def test_a_number_is_read_as_people_print_it(text, value):
    assert read({"loss": r"loss (\S+)"}, f"loss {text}\r\n") == [("loss", 0, value)]


def test_lines_are_counted_across_reads_and_words_are_no_values():
    chunks = "loss 1\nloss information\nlo", "ss 2", "5\nloss 25\n"
    assert read({"x": r"loss (\S+)"}, *chunks) == [("x", 0, 1), ("x", 1, 25), ("x", 2, 25)]


def test_a_progress_bar_that_is_drawn_again_counts_once():
    bar = "\r1/9 loss=3]\r2/9 loss=3]\r2/9 loss=2]\r3/9 loss=2]\n"
    assert read({"x": r"loss=(\S+)"}, bar) == [("x", 0, 3), ("x", 1, 2)]


def test_validation_belongs_to_the_last_update():
    metrics = {
        "loss": r"step (?P<iteration>\d+): (\S+)",
        "score": {"pattern": r"score (\S+)", "operation": "training_validation"},
    }
    assert read(metrics, "step 40: 2\nscore 9\n") == [("loss", 40, 2), ("score", 40, 9)]


def test_a_series_that_is_printed_seldom_sets_nothing_back(run):
    metrics = {name: rf"{name} (\S+)" for name in ("loss", "mean")}
    metrics["score"] = {"pattern": r"score (\S+)", "operation": "training_validation"}
    source = r"print('loss 1\n' * 5 + 'mean 1\nscore 9')"
    result = run(source, script={"metrics": metrics}).finished()
    assert [event.at.iteration for event in result.events_of(0)] == [0, 1, 2, 3, 4, 0, 4]
    assert result.of(Progress)[-1].at.iteration == 4


def test_what_a_subprocess_prints_and_the_last_open_line_count(run):
    source = "import os; os.system('echo loss 1 >&2'); print('loss 2', end='')"
    result = run(source, script={"metrics": {"loss": r"loss (\S+)"}}).finished()
    assert result.values("loss") == [1, 2]


@pytest.mark.parametrize("package", ["torch.utils.tensorboard", "tensorboardX"])
def test_tensorboard_summaries_are_read_though_the_writer_is_left_open(run, package):
    source = f"""
        import numpy
        from {package} import SummaryWriter
        writer, validation = SummaryWriter("runs/a"), SummaryWriter("runs/val")
        for step in (5, 10):
            writer.add_scalar("train/loss", step / 2, step)
            writer.add_scalars("rates", {{"a": 1, "b": 2}}, step)
        validation.add_scalar("train/loss", 7, 10)
        writer.add_scalar("bad\\nname" * 50, 1, 0)
        writer.add_image("picture", numpy.zeros((3, 4, 4)), 10)
        writer.add_text("sample", "words", 10)
    """
    result = run(source).finished()
    assert [(e.at.iteration, e.value) for e in result.events("train/loss")] == [(5, 2.5), (10, 5)]
    assert result.values("train/loss", "training_validation") == [7]
    assert result.values("rates/b") == [2, 2]
    media = [(item.name, item.kind, item.at.iteration) for item in result.of(Media)]
    assert media == [("picture", "image", 10), ("sample", "text", 10)]


def test_event_files_that_came_with_the_code_are_not_this_jobs(run, tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path / "code" / "runs") as writer:
        writer.add_scalar("old", 1, 0)
    source = """
        from torch.utils.tensorboard import SummaryWriter
        SummaryWriter("runs").add_scalar("new", 0.1, 3, new_style=True, double_precision=True)
    """
    assert [(e.name, e.value) for e in run(source).finished().events_of(0)] == [("new", 0.1)]
