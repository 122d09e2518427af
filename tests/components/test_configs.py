import pytest
from pydantic import ValidationError

from tests.support.components import job
from trainshed_core.config import JobConfig

OWN = {"type": "python", "factory": "code:make"}
FIT = {"name": "fit", "loss": {"type": "mse"}}
RIDGE = {"name": "ridge", "loss": {"type": "l2_penalty"}}
STOPPING = {"type": "early_stopping", "metric": "acuracy"}


def composite(*terms):
    return {"loss": {"type": "composite", "terms": list(terms)}}


def rate(**tracker):
    return {"optimizer": {"type": "sgd", "learning_rate": tracker}}


@pytest.mark.parametrize(
    "keys",
    [
        {"optimizer": {"type": "adam", "lr": 1, "weight_decay": {"type": "fixed", "value": 1}}},
        {"optimizer": OWN, "initializer": OWN, "loss": OWN, "model": OWN},
        {"evaluators": [OWN, {"type": "top_k_accuracy", "top_k": 2}], "listeners": [OWN, STOPPING]},
        {"initializer": [{"type": "xavier"}, {"type": "constant", "val": 1, "pattern": "*.bias"}]},
        {"operation": "evaluation", "listeners": [STOPPING]},
        {"model": OWN, "listeners": [STOPPING]},
        composite(FIT, RIDGE) | {"checkpoints": {"best": {"metric": "fit"}}},
        rate(
            type="warm_up",
            iterations=5,
            main={"type": "fixed_per_var", "default": OWN, "values": {"a.*": 0.1}},
        ),
    ],
)
def test_a_config_survives_being_stored(keys):
    config = job(**keys)
    assert JobConfig.model_validate(config.model_dump(mode="json")) == config


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optimizer": {"type": "sgd", "learning_rate": -1}}, "greater than or equal to 0"),
        ({"optimizer": {"type": "sgd", "nesterov": True}}, "nesterov needs a momentum"),
        ({"optimizer": {"type": "adam", "betas": [0.9, 1]}}, "less than 1"),
        (rate(type="linear", base=1, slope=1, min=2, max=1), "is above max"),
        (rate(type="cyclical", base=2, max=1, up_iterations=1), "is above max"),
        (rate(type="cyclical", base=1, max=2, up_iterations=1, gamma=0.5), "gamma has no effect"),
        (rate(type="factor", base=1, factor=1, every_iterations=0), "greater than or equal to 1"),
        ({"initializer": [{"type": "ones"}, {"type": "zeros"}]}, "two rules have no `match`"),
        ({"initializer": {"type": "uniform", "a": 2}}, "is above b"),
        ({"loss": {"type": "cross_entropy", "class_weights": [0, 0]}}, "all 0"),
        (composite(FIT, FIT), 'two terms are named "fit"'),
        (composite(FIT | {"name": "loss"}), "another name"),
        (composite(RIDGE), "all terms are penalties"),
        (composite(FIT, RIDGE) | {"sharding": "fsdp"}, r"loss\.terms\.1: is a penalty"),
        ({"evaluators": [{"type": "f1"}, {"type": "f1"}]}, 'second series called "f1"'),
        ({"listeners": [{"type": "timing"}] * 2}, "second timing"),
        (
            {"listeners": [STOPPING], "evaluators": [{"type": "accuracy"}]},
            r'listeners\.0\.metric: .* never logs.* did you mean "accuracy"',
        ),
        ({"checkpoints": {"best": {"metric": "f1"}}}, "add it to `evaluators`"),
        (
            {"listeners": [{"type": "convergence"}], "data": {"type": "npz", "train": "a"}},
            "without validation data",
        ),
        (
            {
                "listeners": [
                    {"type": "convergence", "criterion": "standard_deviations", "patience": 1}
                ]
            },
            "patience of 2",
        ),
    ],
)
def test_what_needs_neither_model_nor_data_is_refused_at_once(keys, message):
    with pytest.raises(ValidationError, match=message):
        job(**keys)
