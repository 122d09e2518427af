from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.components import (
    CPU,
    UNKNOWN,
    CausalLMOutput,
    job,
    mapping,
    pair,
    python,
    randint,
    randn,
)
from tests.support.data import OWN_MODEL
from trainshed.components.losses import build_loss
from trainshed.data.base import Batch, DataInfo
from trainshed.task.resolver import TaskResolver
from trainshed_core.errors import JobError

LOGITS, LABELS = randn(7, 3), torch.tensor([0, 2, 1, 1, 2, 0, 1])
SOFT = randn(7, 3, seed=1).softmax(1)
WEIGHTS = [1.0, 5.0, 0.5]
TOKENS = torch.tensor([[1, 2, 0, 1], [2, 1, -100, -100], [0, -100, -100, -100]])
ENTROPY = {"type": "cross_entropy"}


def build(config, model=None, info=UNKNOWN):
    config, model = job(model=OWN_MODEL, loss=config), model or nn.Identity()
    return build_loss(config, model, TaskResolver(config, model, info), CPU)


def value(loss, *calls):
    """The loss over several (output, batch), put together as the loop does."""
    terms = [loss.terms(output, batch) for output, batch in calls]
    return sum(
        first.coefficient * sum(t[name].total for t in terms) / sum(t[name].weight for t in terms)
        for name, first in terms[0].items()
    )


def pinball(output, target, level):
    error = target - output
    return torch.where(error > 0, level * error, (level - 1) * error).mean()


def weighted(**arguments):
    return partial(F.cross_entropy, weight=torch.tensor(WEIGHTS), **arguments)


@pytest.mark.parametrize(
    ("config", "output", "target", "reference"),
    [
        (ENTROPY, LOGITS, LABELS, F.cross_entropy),
        (ENTROPY | {"class_weights": WEIGHTS}, LOGITS, LABELS, weighted()),
        (
            ENTROPY | {"class_weights": WEIGHTS, "label_smoothing": 0.2, "ignore_index": 2},
            LOGITS,
            LABELS,
            weighted(label_smoothing=0.2, ignore_index=2),
        ),
        (ENTROPY | {"class_weights": WEIGHTS, "ignore_index": 0}, LOGITS, SOFT, weighted()),
        (ENTROPY, LOGITS, LABELS[:, None].float(), lambda o, _: F.cross_entropy(o, LABELS)),
        (ENTROPY, LOGITS, F.one_hot(LABELS), lambda o, _: F.cross_entropy(o, LABELS)),
        (ENTROPY, randn(3, 4, 5), TOKENS, lambda o, t: F.cross_entropy(o.mT, t)),
        (ENTROPY, randn(3, 2, 4, 5), randint(2, 3, 4, 5), F.cross_entropy),
        (
            {"type": "bce_with_logits", "pos_weight": WEIGHTS},
            LOGITS,
            SOFT,
            partial(F.binary_cross_entropy_with_logits, pos_weight=torch.tensor(WEIGHTS)),
        ),
        (
            {"type": "bce_with_logits"},
            randn(7, 1),
            LABELS % 2,
            lambda o, t: F.binary_cross_entropy_with_logits(o[:, 0], t.float()),
        ),
        ({"type": "mse"}, LOGITS, SOFT, F.mse_loss),
        ({"type": "mse"}, randn(7, 1), SOFT[:, 0], lambda o, t: F.mse_loss(o[:, 0], t)),
        ({"type": "l1"}, randn(7), SOFT[:, :1], lambda o, t: F.l1_loss(o, t[:, 0])),
        ({"type": "huber", "delta": 0.5}, LOGITS, SOFT, partial(F.huber_loss, delta=0.5)),
        ({"type": "hinge", "margin": 2}, LOGITS, LABELS, partial(F.multi_margin_loss, margin=2)),
        ({"type": "hinge"}, randn(7), LABELS % 2, lambda o, t: (1 - (2 * t - 1) * o).relu().mean()),
        ({"type": "hinge"}, randn(7), LABELS % 2 * 2 - 1, lambda o, t: (1 - t * o).relu().mean()),
        ({"type": "quantile", "quantile": 0.9}, LOGITS, SOFT, partial(pinball, level=0.9)),
        (
            {"type": "quantile", "quantile": [0.1, 0.5, 0.8]},
            LOGITS,
            SOFT[:, 0],
            lambda o, t: sum(pinball(o[:, i], t, q) for i, q in enumerate([0.1, 0.5, 0.8])) / 3,
        ),
        (python(lambda: F.smooth_l1_loss), LOGITS, SOFT, F.smooth_l1_loss),
        (python(lambda: lambda o, t: (o - t).abs().sum(1) / 3), LOGITS, SOFT, F.l1_loss),
        (python(nn.MSELoss), randn(7, 1), SOFT[:, 0], lambda o, t: F.mse_loss(o[:, 0], t)),
        (None, LOGITS, LABELS, F.cross_entropy),
        (None, LOGITS, SOFT, F.mse_loss),
    ],
)
def test_a_loss_over_uneven_parts_equals_torchs_over_the_whole(config, output, target, reference):
    output = output.clone().requires_grad_()
    parts = [(output[rows], pair(target[rows])) for rows in (slice(1), slice(1, None))]
    ours, expected = value(build(config), *parts), reference(output, target)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, output) for each in (ours, expected)))


@pytest.mark.parametrize(
    ("config", "output", "target", "weight"),
    [
        ({"type": "mse"}, LOGITS, SOFT, 7),
        (ENTROPY, randn(3, 4, 3), TOKENS, 7),
        (ENTROPY | {"class_weights": WEIGHTS}, LOGITS, LABELS, 2 * 1 + 3 * 5 + 2 * 0.5),
    ],
)
def test_the_weight_is_rows_or_tokens_or_summed_class_weights(config, output, target, weight):
    assert build(config).terms(output, pair(target))["loss"].weight == weight


def test_half_precision_outputs_are_summed_in_full_precision():
    term = build({"type": "l1"}).terms(torch.ones(1001).bfloat16(), pair(torch.zeros(1001)))
    assert term["loss"].total.item() == 1001


@pytest.mark.parametrize(
    ("config", "output", "target", "message"),
    [
        ({"type": "mse"}, LOGITS, randn(7), r"shape \(7, 3\) and the target has shape \(7,\)"),
        ({"type": "mse"}, randn(3, 3), randn(3), "one number for each"),
        ({"type": "mse"}, randn(2, 3, 4), randn(2, 4, 3), "one number for each"),
        ({"type": "mse"}, LOGITS, LABELS, "for classes use `cross_entropy`"),
        (python(nn.MSELoss), randn(3, 3), randn(3), "one number for each"),
        (ENTROPY, LOGITS, LABELS + 1, "label 3 is out of range for a model with 3 outputs"),
        (ENTROPY, LOGITS, LABELS - 1, "label -1 is out of range"),
        (ENTROPY, LOGITS, LABELS + 0.5, r"label 0\.5 is not a class index"),
        (ENTROPY, LOGITS, randint(3, 7, 2), "one more axis"),
        (ENTROPY, randn(7, 1), LABELS * 0, "use `bce_with_logits`"),
        (ENTROPY | {"class_weights": [1, 2]}, LOGITS, LABELS, r"loss\.class_weights: there are 2"),
        ({"type": "bce_with_logits"}, randn(7), LABELS, "target 2 is out of range"),
        ({"type": "bce_with_logits", "pos_weight": [1, 2]}, LOGITS, SOFT, r"loss\.pos_weight"),
        ({"type": "hinge"}, randn(7), LABELS, "label 2 is out of range"),
        ({"type": "hinge"}, LOGITS, LABELS + 1, "label 3 is out of range"),
        ({"type": "quantile", "quantile": [0.1, 0.9]}, LOGITS, randn(7), "must give 2 numbers"),
        ({"type": "model"}, LOGITS, LABELS, r"it returned a tensor of shape \(7, 3\)"),
        ({"type": "model"}, {"loss": randn(), "loss_weight": -1}, LABELS, "not negative"),
        ({"type": "model"}, {"loss": randn(), "loss_weight": SOFT}, LABELS, "return one number"),
        (ENTROPY, {"a": LOGITS, "b": LOGITS}, LABELS, "a dict with a, b"),
        (ENTROPY, LOGITS, ["cat"] * 7, "must be one tensor"),
        (python(lambda: lambda o, t: 0.5), LOGITS, LABELS, "the loss returned a float"),
    ],
)
def test_what_does_not_fit_is_refused_in_words(config, output, target, message):
    with pytest.raises(JobError, match=message):
        build(config).terms(output, pair(target))


def test_a_bad_label_in_a_later_batch_is_explained_too():
    loss = build(ENTROPY)
    loss.terms(LOGITS, pair(LABELS))
    with pytest.raises(JobError, match="label 4 is out of range"):
        loss.terms(LOGITS, pair(LABELS * 2))


def test_a_model_too_narrow_for_the_classes_fails_on_the_first_batch():
    with pytest.raises(JobError, match="label 3 is out of range"):
        build(ENTROPY, info=DataInfo(None, 4, tuple("abcd"))).terms(LOGITS, pair(LABELS))


def test_a_batch_without_a_target_says_so():
    with pytest.raises(JobError, match="the batch has no target"):
        build(None).terms(LOGITS, Batch((), {}, None, 7))


@pytest.mark.parametrize("config", [None, {"type": "model"}])
@pytest.mark.parametrize(
    "wrap",
    [lambda x: x, lambda x: {"loss": x}, lambda x: (x, LOGITS), lambda x: SimpleNamespace(loss=x)],
)
def test_a_models_own_loss_is_a_mean_over_rows(config, wrap):
    (term,) = build(config).terms(wrap(torch.tensor(2.0)), pair(LABELS)).values()
    assert (term.total, term.weight) == (14, 7)


def test_named_losses_add_up_unless_one_is_the_total():
    named = {"kl": torch.tensor(1.0), "fit": torch.tensor(2.0), "loss_weight": torch.tensor(5)}
    for config in ({"type": "model"}, python(lambda: lambda output, target: output)):
        terms = build(config).terms(named, pair(LABELS))
        assert [(name, t.total, t.weight) for name, t in terms.items()] == [
            ("fit", 10, 5),
            ("kl", 5, 5),
        ]
        assert value(build(config), (named, pair(LABELS))) == 3
        assert value(build(config), (named | {"loss": torch.tensor(9.0)}, pair(LABELS))) == 9


@pytest.mark.parametrize("config", [None, ENTROPY])
@pytest.mark.parametrize(("kind", "shift"), [(dict, 0), (CausalLMOutput, 1)])
def test_token_losses_are_weighted_by_the_tokens_that_they_are_a_mean_of(config, kind, shift):
    def mean(logits, labels):
        return F.cross_entropy(logits[:, : 4 - shift].mT, labels[:, shift:])

    logits = randn(3, 4, 3).requires_grad_()
    # With the shift, the last row has no label left, and its own mean is NaN.
    rows = zip(logits.split(1), TOKENS.split(1), strict=True)
    calls = [(kind(loss=mean(o, t), logits=o), mapping(t)) for o, t in rows]
    ours, expected = value(build(config), *calls), mean(logits, TOKENS)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits) for each in (ours, expected)))


def composite(**terms):
    return {"type": "composite", "terms": [{"name": name, **t} for name, t in terms.items()]}


def test_penalties_count_once_however_the_batch_is_split():
    model = nn.Linear(2, 2)
    config = composite(
        lasso={"loss": {"type": "l1_penalty", "match": "bias"}, "weight": 0.1},
        fit={"loss": ENTROPY | {"class_weights": WEIGHTS}, "weight": 2},
        ridge={"loss": {"type": "l2_penalty"}, "weight": 0.3},
    )
    loss = build(config, model)
    ours = value(loss, (LOGITS[:2], pair(LABELS[:2])), (LOGITS[2:], pair(LABELS[2:])))
    penalties = 0.1 * model.bias.abs().sum() + 0.3 * model.weight.square().sum()
    torch.testing.assert_close(ours, 2 * weighted()(LOGITS, LABELS) + penalties)
    assert loss.weights_ahead(pair(LABELS)) is None


def test_terms_on_parts_of_the_output_announce_their_own_denominators():
    config = composite(
        kind={"loss": ENTROPY | {"ignore_index": 1}, "output": "kind", "target": 0},
        size={"loss": {"type": "mse"}, "output": "size", "target": 1, "weight": 0.5},
        ridge={"loss": {"type": "l2_penalty"}, "weight": 0},
    )
    loss, batch = build(config, nn.Linear(1, 1)), Batch((), {}, [LABELS, SOFT], 7)
    output = {"kind": LOGITS, "size": 2 * LOGITS}
    assert [t.weight for t in loss.terms(output, batch).values()] == [4, 7, 4]
    assert loss.weights_ahead(batch) == [4, 7, 4]
    expected = F.cross_entropy(LOGITS, LABELS, ignore_index=1) + F.mse_loss(2 * LOGITS, SOFT) / 2
    torch.testing.assert_close(value(loss, (output, batch)), expected)
    with pytest.raises(JobError, match=r'loss\.terms\.1\.output: .* did you mean "sizes"'):
        loss.terms({"kind": LOGITS, "sizes": LOGITS}, batch)


def test_a_term_whose_weight_is_known_too_late_keeps_its_mean_over_the_announced_one():
    late = python(lambda: lambda o, t: {"loss": torch.tensor(3.0), "loss_weight": 100})
    loss = build(composite(fit={"loss": ENTROPY}, late={"loss": late}))
    term = loss.terms(LOGITS, pair(LABELS))["late"]
    assert (term.total, term.weight) == (pytest.approx(21), loss.weights_ahead(pair(LABELS))[1])


def test_a_torch_loss_that_sums_is_refused_since_its_value_would_depend_on_the_split():
    with pytest.raises(JobError, match="reduction: sum"):
        build(python(nn.MSELoss, args={"reduction": "sum"}))


def test_a_loss_that_is_a_module_is_exposed_for_training():
    own = nn.Bilinear(3, 3, 1)
    assert build(python(lambda: own)).module is own
    assert build(python(lambda: F.mse_loss)).module is build(None).module is None
    config = composite(fit={"loss": ENTROPY}, own={"loss": python(lambda: own)})
    assert list(build(config).module) == [own]
    assert build(composite(fit={"loss": ENTROPY})).module is None


def test_a_loss_weight_of_zero_leaves_the_gradients_finite():
    logits, mask = LOGITS.clone().requires_grad_(), torch.zeros(7, 3)
    output = {
        "logits": logits,
        "loss": (logits * mask).sum() / mask.sum(),
        "loss_weight": mask.sum(),
    }
    (term,) = build({"type": "model"}).terms(output, pair(LABELS)).values()
    term.total.backward()
    assert term.weight == 0
    assert not logits.grad.any()
