import pytest
import torch
from torch import nn

from tests.support.components import UNKNOWN, job, python, randn
from trainshed.components.models import build_model
from trainshed.components.networks import Cnn, Mlp
from trainshed.data.base import DataInfo
from trainshed.training.modes import prepare_for_training
from trainshed_core.errors import JobError

IMAGES = DataInfo((1, 12, 12), 3, ("a", "b", "c"))


def assert_same_function(model, plain, x):
    plain.load_state_dict(dict(zip(plain.state_dict(), model.state_dict().values(), strict=True)))
    for each in (model, plain):
        torch.manual_seed(0)
        each(x).square().sum().backward()
    torch.testing.assert_close(model.eval()(x), plain.eval()(x))
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))


def test_an_mlp_is_linear_layers_on_the_flattened_input():
    model = build_model(job(model={"type": "mlp", "hidden": [5], "dropout": 0.5}), IMAGES)
    assert list(model.state_dict()) == [
        f"layers.{index}.{name}" for index in (0, 1) for name in ("weight", "bias")
    ]
    plain = [nn.Flatten(), nn.Linear(144, 5), nn.ReLU(), nn.Dropout(), nn.Linear(5, 3)]
    assert_same_function(model, nn.Sequential(*plain), randn(4, 1, 12, 12))


@pytest.mark.parametrize(("activation", "layer"), [("relu", nn.ReLU), ("gelu", nn.GELU)])
@pytest.mark.parametrize(("padding", "pad", "side"), [("same", 1, 3), ("valid", 0, 1)])
def test_a_cnn_is_convolutions_with_pooling_and_then_an_mlp(activation, layer, padding, pad, side):
    config = {"type": "cnn", "channels": [2, 4], "hidden": [6]}
    model = build_model(job(model=config | {"activation": activation, "padding": padding}), IMAGES)
    plain = nn.Sequential(
        *(nn.Conv2d(1, 2, 3, padding=pad), layer(), nn.MaxPool2d(2)),
        *(nn.Conv2d(2, 4, 3, padding=pad), layer(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(4 * side * side, 6), layer(), nn.Linear(6, 3)),
    )
    assert_same_function(model, plain, randn(4, 1, 12, 12))


@pytest.mark.parametrize(("kind", "plain"), [("mlp", Mlp), ("cnn", Cnn)])
def test_the_weights_load_into_the_class_built_with_the_configs_arguments(kind, plain):
    model = build_model(job(model={"type": kind, "batch_norm": True}), IMAGES)
    own = plain((12, 12), 3, batch_norm=True)
    own.load_state_dict(model.state_dict())
    assert own(randn(2, 12, 12)).equal(model(randn(2, 1, 12, 12)))


@pytest.mark.parametrize(
    ("loss", "info", "outputs"),
    [
        (None, DataInfo((3,), 2, ("no", "yes")), 2),
        ({"type": "bce_with_logits"}, DataInfo((3,), 2, ("no", "yes")), 1),
        ({"type": "bce_with_logits"}, DataInfo((3,), 2, None), 2),
        ({"type": "hinge"}, DataInfo((3,), 2, ("no", "yes")), 1),
        ({"type": "quantile", "quantile": [0.1, 0.5, 0.9]}, DataInfo((3,), 2, None), 6),
    ],
)
def test_the_last_layer_suits_the_data_and_the_loss(loss, info, outputs):
    assert build_model(job(loss=loss), info)(randn(4, 3)).shape == (4, outputs)


@pytest.mark.parametrize(
    ("model", "info", "message"),
    [
        ({"type": "mlp"}, UNKNOWN, "type: python"),
        ({"type": "mlp"}, DataInfo((3,), None, None), r"model\.outputs"),
        ({"type": "cnn"}, DataInfo((64,), 2, None), r"has shape \(64,\); use `mlp`"),
        ({"type": "cnn", "channels": [1] * 4}, IMAGES, "nothing is left .* after convolution 4"),
        (python(lambda: "net"), UNKNOWN, r"returned a str; it must return a torch\.nn\.Module"),
    ],
)
def test_a_model_that_cannot_be_built_says_why(model, info, message):
    with pytest.raises(JobError, match=message):
        build_model(job(model=model), info)


@pytest.mark.parametrize(
    ("model", "x"), [(Mlp(4, 2), randn(3, 5)), (Cnn((4, 8), 2), randn(3, 8, 4))]
)
def test_rows_of_another_shape_are_refused(model, x):
    with pytest.raises(JobError, match="the model was built for"):
        model(x)


def test_batch_norm_trains_on_a_batch_of_one_row():
    model = Mlp(3, 2, batch_norm=True)
    assert model.train()(randn(1, 3)).equal(model.eval()(randn(1, 3)))


def test_frozen_norms_stay_in_eval_mode_and_the_rest_trains():
    body = nn.Sequential(
        nn.Linear(2, 2), nn.BatchNorm1d(2), nn.BatchNorm1d(2, affine=False), nn.Dropout()
    )
    head = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2, affine=False))
    model = nn.ModuleDict({"body": body, "head": head})
    prepare_for_training(model, job(trainable=["head.*"]))
    trained = [name for name, p in model.named_parameters() if p.requires_grad]
    assert trained == ["head.0.weight", "head.0.bias"]
    assert [each.training for each in (*body, *head)] == [True, False, False, True, True, True]


def test_a_tied_weight_is_trained_by_its_second_name():
    model = nn.Sequential(nn.Embedding(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    prepare_for_training(model, job(trainable=["1.weight"]))
    assert [p.requires_grad for p in model.parameters()] == [True, False]


def test_a_misspelt_trainable_glob_is_refused():
    with pytest.raises(JobError, match=r'trainable: "layer\.1\.\*" .* mean "layers\.1\.\*"'):
        prepare_for_training(Mlp(2, 2), job(trainable=["layer.1.*"]))


def test_a_model_must_fit_in_the_memory_that_a_container_allows(monkeypatch):
    monkeypatch.setattr("trainshed.components.models.usable_memory_bytes", lambda: 2**29)
    with pytest.raises(JobError, match=r"would take 1\.0 GiB, and this node allows 0\.5 GiB"):
        build_model(job(model={"type": "mlp", "hidden": [2**14, 2**14]}), IMAGES)
