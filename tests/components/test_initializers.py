import copy

import pytest
import torch
from torch.nn import init

from tests.support.components import job, python
from trainshed.components.initializers import initialize
from trainshed.components.networks import Mlp
from trainshed_core.errors import JobError


@pytest.mark.parametrize(
    ("kind", "function", "arguments"),
    [
        ({"type": "zeros"}, init.zeros_, {}),
        ({"type": "ones"}, init.ones_, {}),
        ({"type": "constant"}, init.constant_, {"val": 3}),
        ({"type": "uniform"}, init.uniform_, {}),
        ({"type": "uniform"}, init.uniform_, {"a": -2, "b": 3}),
        ({"type": "normal"}, init.normal_, {"mean": 1, "std": 2}),
        ({"type": "truncated_normal"}, init.trunc_normal_, {"std": 2, "b": 1}),
        ({"type": "xavier"}, init.xavier_uniform_, {}),
        ({"type": "xavier", "distribution": "normal"}, init.xavier_normal_, {"gain": 2}),
        ({"type": "kaiming"}, init.kaiming_uniform_, {"a": 0.5}),
        ({"type": "kaiming", "distribution": "normal"}, init.kaiming_normal_, {"mode": "fan_out"}),
        ({"type": "orthogonal"}, init.orthogonal_, {"gain": 2}),
    ],
)
def test_one_initializer_sets_the_matrices_as_torch_does(kind, function, arguments):
    model = Mlp(3, 2, [5])
    expected = copy.deepcopy(model)
    torch.manual_seed(1)
    initialize(model, job(initializer=kind | arguments))
    torch.manual_seed(1)
    for layer in expected.layers:
        function(layer.weight, **arguments)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("order", [1, -1])
def test_each_parameter_takes_its_closest_rule(order):
    rules = [
        {"type": "ones"},
        {"type": "constant", "value": 2, "match": "*.bias"},
        {"type": "constant", "value": 3, "match": "layers.1.*"},
    ]
    model = Mlp(1, 1, [1])
    initialize(model, job(initializer=rules[::order]))
    assert [parameter.item() for parameter in model.parameters()] == [1, 2, 3, 3]


def test_a_rule_for_matrices_passes_over_the_vectors_that_its_glob_matches():
    model = Mlp(4, 4, [])
    bias = model.layers[0].bias.clone()
    initialize(model, job(initializer={"type": "orthogonal", "match": "layers.*"}))
    torch.testing.assert_close(model.layers[0].weight @ model.layers[0].weight.T, torch.eye(4))
    assert model.layers[0].bias.equal(bias)


def test_a_python_initializer_sees_every_parameter():
    model = Mlp(1, 1, [])
    initialize(model, job(initializer=python(lambda: lambda name, tensor: tensor.fill_(len(name)))))
    assert [p.item() for p in model.parameters()] == [len("layers.0.weight"), len("layers.0.bias")]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"type": "zeros", "match": "layer.0.*"}, r'did you mean "layers\.0\.\*"'),
        ({"type": "xavier", "match": "*.bias"}, r"initializer\.0: `xavier` needs a matrix"),
        (python(lambda: 3), "must return a function"),
    ],
)
def test_a_rule_that_cannot_apply_is_refused(rule, message):
    with pytest.raises(JobError, match=message):
        initialize(Mlp(2, 2), job(initializer=[rule]))
