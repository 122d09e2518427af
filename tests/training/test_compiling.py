import shutil
from functools import partial

import pytest
import torch

from tests.support import components
from tests.support.plain_training import assert_matches, train_plainly
from tests.support.training_code import job, python, with_onednn
from trainshed.training.compiling import suits_graphs


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_compiled_model_matches_plain_pytorch(run):
    config = job(python("mlp", width=8), python("classes", rows=48, validation=0), compile=True)
    assert_matches(
        run(config, "shared", prepare=partial(with_onednn, compiled=True)), train_plainly(config)
    )


@pytest.mark.parametrize(
    ("width", "keys", "device", "expected"),
    [
        (8, {}, "cuda", True),
        (8, {}, "cpu", False),
        (10_000, {}, "cuda", False),
        (8, {"micro_batch_size": 4}, "cuda", False),
        (8, {"sharding": "fsdp"}, "cuda", False),
        (8, {"model": python("mlp")}, "cuda", False),
        (8, {"listeners": [python("Counting")]}, "cuda", False),
    ],
)
def test_graphs_are_for_small_built_in_models_with_one_pass_an_update(
    width, keys, device, expected
):
    model = torch.nn.Linear(width, width, device="meta")
    assert suits_graphs(model, components.job(**keys), torch.device(device)) == expected
