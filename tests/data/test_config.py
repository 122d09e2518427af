import pytest
from pydantic import ValidationError

from trainshed_core.config import JobConfig


@pytest.mark.parametrize(
    ("data", "operation", "message"),
    [
        ({"type": "npz"}, "training", r"needs `data\.train`"),
        ({"type": "npz", "train": "a"}, "evaluation", r"needs `data\.validation`"),
        ({"type": "idx", "train": "a"}, "inference", r"needs `data\.predict`"),
        ({"type": "table", "train": "a"}, "training", r"needs `data\.target`"),
        ({"type": "npz", "validation": "a", "validation_fraction": 0.1}, "training", "not both"),
        ({"type": "table", "encoding": "rot13"}, "training", "no such text encoding"),
    ],
)
def test_what_can_be_seen_without_the_data_is_refused_at_once(data, operation, message):
    job = {"model": {"type": "mlp"}, "epochs": 1, "data": data, "operation": operation}
    with pytest.raises(ValidationError, match=message):
        JobConfig.model_validate(job)
