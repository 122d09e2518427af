"""What is stored once, what each rank writes and reads, and models built on the meta device."""

import shutil
from functools import partial

import pytest
import safetensors.torch
import torch

from tests.support import checkpoint_code
from tests.support.checkpoint_code import python
from tests.support.ranks import run_ranks
from tests.support.training_code import job
from trainshed.training.checkpoints.files import Checkpoint
from trainshed.training.checkpoints.staging import Stager
from trainshed_core.protocol import AttemptSpec
from trainshed_core.tensor_files import LocalFolder, rank_of_shard

ADAM = {"type": "adam", "learning_rate": 0.01, "eps": 1e-4}


def frozen_job(**more):
    return job(python("frozen_body"), epochs=1, checkpoints={"every_iterations": 1}, **more)


def frozen_hashes(saved):
    return {f.sha256 for part in saved.parts for f in part.files if "frozen" in f.name}


def test_frozen_weights_are_copied_once_also_with_an_average_and_after_a_restart(run, tmp_path):
    config = frozen_job(ema={"decay": 0.5})
    prepare = partial(checkpoint_code.with_copies_noted, tmp_path / "copied")
    first = run(config, prepare=prepare).finished()
    second = run(config, prepare=prepare, resume_from=first.checkpoints[1]).finished()
    assert (tmp_path / "copied").read_text().split().count("frozen") == 1
    assert len(set().union(*map(frozen_hashes, first.checkpoints + second.checkpoints))) == 1
    assert second.checkpoints[-1].model_file == first.checkpoints[-1].model_file


@pytest.mark.parametrize("way", ["one", "fsdp"])
def test_a_frozen_weight_that_job_code_changes_is_stored_again(run, way):
    saved = run(frozen_job(listeners=[python("SwapFrozen")]), way).finished().checkpoints
    before, after = (saved[index].weights["0.2.weight"] for index in (1, 2))
    assert after[-1, -2:].tolist() == before[-1, -2:].flip(0).tolist() != before[-1, -2:].tolist()
    assert frozen_hashes(saved[0]) == frozen_hashes(saved[1]) != frozen_hashes(saved[2])
    assert frozen_hashes(saved[2]) == frozen_hashes(saved[-1])


def test_equal_tensors_give_equal_bytes_in_any_order_split_or_not(tmp_path):
    kinds = (torch.bool, torch.bfloat16, torch.float64, torch.complex64, torch.uint8)
    tensors = {str(kind): torch.arange(15).view(3, 5).t().to(kind) for kind in kinds}
    tensors |= {"é": torch.tensor(2.5), "none": torch.empty(0, 3), "big": torch.rand(20_000)}
    metadata = {key: key * 2 for key in "zebra"}
    stager = Stager(AttemptSpec("job", 0, {}, 0, 1, "cpu", str(tmp_path), "", ""))
    backwards = [dict(reversed(each.items())) for each in (tensors, metadata)]
    ways = stager.stage(tensors, metadata), stager.stage(*backwards, frozen={"big": "frozen"})
    assert [bool(way.plain) for way in ways] == [True, False]
    files = []
    for index, way in enumerate(ways):
        for name, file in way.files("model").items():
            file.save(tmp_path / str(index), name)
        files.append(b"".join(LocalFolder(tmp_path / str(index)).plain_chunks("model")))
        stored = Checkpoint(tmp_path / str(index)).weights().tensors
        torch.testing.assert_close(stored, tensors, rtol=0, atol=0)
    assert files[0] == files[1]
    torch.testing.assert_close(safetensors.torch.load(files[0]), tensors, rtol=0, atol=0)


def test_each_rank_writes_its_own_rows_and_they_open_on_any_device_count(run, tmp_path):
    config = job(python("layered"), optimizer=ADAM, ema={"decay": 0.5}, sharding="fsdp")
    config |= {"checkpoints": {"every_iterations": 3}, "epochs": 1}
    first = run_ranks(config, tmp_path, 3).finished()
    start, whole = first.checkpoints[0], first.weights["first.weight"]
    for rank, part in enumerate(first.checkpoints[-1].parts):
        assert {rank_of_shard(file.name) for file in part.files} == {None, rank}
        shard = first.checkpoints[-1].folder / f"shards/rank-{rank}/model.00.safetensors"
        assert torch.equal(safetensors.torch.load_file(shard)["first.weight"], whole.chunk(3)[rank])
    for ranks in (1, 2):
        again = run_ranks(config, tmp_path, ranks, resume_from=start).finished()
        torch.testing.assert_close(again.weights, first.weights)

    scoring = job(config["model"], operation="evaluation", epochs=None)
    scoring["init_from"] = {"job": "j0123456789a"}
    scored = run(scoring, init_from=first.checkpoints[-1]).finished()
    expected = first.values("loss", "training_validation")
    assert scored.values("loss", "evaluation") == pytest.approx(expected)


def test_a_ranks_rows_are_read_without_the_other_ranks_files(run):
    result = run(job(python("layered"), iterations=1), "fsdp").finished()
    expected, folder = result.weights["first.weight"][4:], result.checkpoints[-1].folder
    shutil.rmtree(folder / "shards/rank-0")
    assert torch.equal(Checkpoint(folder).weights().tensors["first.weight"][4:8], expected)


@pytest.mark.parametrize("way", ["one", "fsdp"])
def test_a_meta_model_trains_as_one_built_in_memory_and_resumes(run, way):
    initializer = [{"type": "uniform", "a": -1, "b": 1, "match": "norm.bias"}]
    settings = {"epochs": 1, "initializer": initializer, "checkpoints": {"every_iterations": 2}}
    config = job(python("layered", meta=True), **settings)
    expected = run(job(python("layered"), **settings)).finished()
    result = run(config, way).finished()
    torch.testing.assert_close(result.weights, expected.weights)
    resumed = run(config, way, resume_from=result.checkpoints[0]).finished()
    assert resumed.checkpoints[-1].model_file == result.checkpoints[-1].model_file


@pytest.mark.parametrize(
    ("fault", "words"),
    [("no reset", 'leaves "offset" without values'), ("outside a reset", 'sets "last.bias"')],
)
def test_a_meta_model_whose_first_weights_are_not_known_is_refused(run, fault, words):
    assert words in run(job(python("layered", meta=True, fault=fault))).failure.message
