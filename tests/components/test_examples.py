from pathlib import Path

import pytest

from tests.support.ranks import run_ranks
from trainshed_core.config import JobConfig
from trainshed_core.config.parsing import parse_config_text

EXAMPLES = Path(__file__).parents[2] / "examples"


def read(name):
    """The example's config, with its paths made absolute."""
    folder = EXAMPLES / name
    config = parse_config_text((folder / "config.yaml").read_bytes())
    for section, key in [(config, "code"), (config.get("data", {}), "train")]:
        if isinstance(section.get(key), str):
            section[key] = str((folder / section[key]).resolve(strict=True))
    return config


@pytest.mark.parametrize("name", sorted(p.parent.name for p in EXAMPLES.glob("*/config.yaml")))
def test_an_example_is_valid_and_listed(name):
    job = {key: value for key, value in read(name).items() if key != "sweep"}
    assert JobConfig.model_validate(job).name == name
    assert f"[{name}]({name})" in (EXAMPLES / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "changes", "metric"),
    [
        ("wine-csv", {"epochs": 2}, "loss"),
        ("rbm", {"epochs": 2}, "reconstruction_error"),
        ("distillation", {"epochs": 14, "validation": {"every_iterations": 280}}, "loss"),
        (
            "language-model",
            {"iterations": 4, "validation": {"every_iterations": 2, "max_batches": 1}},
            "perplexity",
        ),
    ],
)
def test_an_example_that_needs_no_download_learns(name, changes, metric, tmp_path):
    result = run_ranks(read(name) | changes, tmp_path).finished()
    first, last = result.values(metric, "training_validation")
    assert last < first
