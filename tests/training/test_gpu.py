"""The paths that only a CUDA device takes."""

import math
from functools import partial

import pytest
import torch

from tests.support.plain_training import assert_matches, train_plainly
from tests.support.training_code import job, python, with_graphs_noted
from trainshed.training.reducers.fsdp import handles_unused_parameters

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
recent_fsdp = pytest.mark.skipif(not handles_unused_parameters(), reason="needs torch 2.13")


@pytest.mark.parametrize(
    "way",
    [
        "one",
        *(pytest.param(way, marks=two_gpus) for way in ("micro", "nodes")),
        pytest.param("fsdp", marks=[two_gpus, recent_fsdp]),
    ],
)
def test_training_and_resuming_match_plain_pytorch(run, way):
    config = job(python("Tagger"), python("tokens", rows=50), checkpoints={"every_iterations": 3})
    plain, result = train_plainly(config), run(config, way, kind="cuda")
    assert_matches(result, plain, 1e-4)
    resumed = run(config, way, kind="cuda", resume_from=result.checkpoints[0])
    assert_matches(resumed, plain._replace(losses=plain.losses[3:]), 1e-4)


@pytest.mark.parametrize(
    "changes", [{"precision": "bf16"}, {"precision": "fp16"}, {"compile": True}]
)
def test_faster_modes_follow_fp32(run, changes):
    config = job(data=python("classes", rows=48), **changes)
    assert_matches(run(config, kind="cuda"), train_plainly(config), 5e-2)


def test_a_small_compiled_built_in_model_is_replayed_as_a_graph(run, tmp_path):
    model = {"type": "mlp", "hidden": [96, 96], "activation": "tanh"}
    config = job(model, python("classes", rows=48), compile=True)
    result = run(config, kind="cuda", prepare=partial(with_graphs_noted, tmp_path / "graphs"))
    assert_matches(result, train_plainly(config | {"model": python("built_in_mlp")}), 1e-3)
    assert (tmp_path / "graphs").read_text() == "True"


def test_an_update_never_waits_for_the_device(run):
    """The reporter's thread does wait, and the mode is the whole process's, so hold that back."""
    start = "run._reporter._sending.acquire(); torch.cuda.set_sync_debug_mode('error')"
    end = "torch.cuda.set_sync_debug_mode('default'); run._reporter._sending.release()"
    listeners = [
        python("Does", hook="on_batch_start", iteration=2, statement=start),
        python("Does", hook="on_batch_end", iteration=2, statement=end),
    ]
    run(job(listeners=listeners), kind="cuda").finished()


def test_divergence_is_reported_at_its_own_iteration(run):
    poison = "next(run.model.parameters()).data.fill_(nan)"
    listener = python("Does", hook="on_batch_end", iteration=0, statement=poison)
    result = run(job(listeners=[listener]), kind="cuda")
    assert result.failure.at.iteration == 1
    assert math.isnan(result.curve()[1])
