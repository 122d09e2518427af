import pytest
from pydantic import ValidationError

from trainshed_core.config import JobConfig


@pytest.mark.parametrize(
    ("data", "operation", "message"),
    [
        ({"type": "npz"}, "training", r"data\.train: .* needs"),
        ({"type": "npz", "train": "a"}, "evaluation", r"data\.validation: .* needs"),
        ({"type": "idx", "train": "a"}, "inference", r"data\.predict: .* needs"),
        ({"type": "table", "train": "a"}, "training", r"data\.target: .* needs"),
        ({"type": "npz", "validation": "a", "validation_fraction": 0.1}, "training", "not both"),
        ({"type": "table", "encoding": "rot13"}, "training", "no such text encoding"),
        ({"type": "table", "dates": {"day": "DD/MM/YYYY"}}, "training", "`strptime` format"),
        ({"type": "table", "numeric": ["a"], "categorical": ["A"]}, "training", "keep it in one"),
    ],
)
def test_what_can_be_seen_without_the_data_is_refused_at_once(data, operation, message):
    job = {"model": {"type": "mlp"}, "epochs": 1, "data": data, "operation": operation}
    with pytest.raises(ValidationError, match=message):
        JobConfig.model_validate(job)
