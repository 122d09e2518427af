import math
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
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
from trainshed.components.evaluators import build_evaluators, higher_is_better
from trainshed.components.metrics import torchmetrics
from trainshed.data.base import DataInfo
from trainshed_core.errors import JobError

tm = torchmetrics.functional
LOGITS, LABELS = randn(40, 4), randint(4, 40)
YES, TAGS, NUMBERS = randint(2, 40), randint(2, 40, 4), randn(40, 4, seed=1)
# The first row alone looks like a probability, which must not change how it is read.
LOGIT = torch.cat([torch.tensor([[0.3]]), randn(39, 1)])
TOKENS = randint(4, 40, 5).masked_fill(randint(3, 40, 5, seed=1) == 0, -100)
TOKENS[0] = -100
BCE = {"type": "bce_with_logits"}
QUANTILES = {"type": "quantile", "quantile": [0.9, 0.1, 0.5]}


def build(evaluator, loss=None, info=UNKNOWN):
    return build_evaluators(job(evaluators=[evaluator], loss=loss), info, CPU)[0]


def merged(evaluator, output, target, loss=None, info=UNKNOWN):
    """Over three ranks, of which the one that computes had no rows."""
    ranks = [build(evaluator, loss, info) for _ in range(3)]
    for rank, rows in [(1, slice(1)), (2, slice(1, 9)), (2, slice(9, None))]:
        ranks[rank].update(output[rows], pair(target[rows]))
    return ranks[0].compute([rank.state() for rank in ranks])


def share(hits):
    return hits.double().mean()


@pytest.mark.parametrize(
    ("evaluator", "loss", "output", "target", "expected"),
    [
        ({"type": "accuracy"}, None, LOGITS, LABELS, share(LOGITS.argmax(1) == LABELS)),
        (
            {"type": "accuracy"},
            None,
            LOGITS,
            NUMBERS.softmax(1),
            share(LOGITS.argmax(1) == NUMBERS.argmax(1)),
        ),
        ({"type": "accuracy"}, BCE, LOGIT, YES, share((LOGIT[:, 0] > 0) == YES)),
        (
            {"type": "accuracy"},
            {"type": "hinge"},
            LOGIT,
            2 * YES - 1,
            share((LOGIT[:, 0] > 0) == YES),
        ),
        (
            {"type": "accuracy"},
            {"type": "cross_entropy", "ignore_index": 3},
            LOGITS,
            LABELS,
            share((LOGITS.argmax(1) == LABELS)[LABELS != 3]),
        ),
        (
            {"type": "accuracy"},
            None,
            randn(40, 5, 4),
            TOKENS,
            share((randn(40, 5, 4).argmax(2) == TOKENS)[TOKENS >= 0]),
        ),
        (
            {"type": "top_k_accuracy", "k": 2},
            None,
            LOGITS,
            LABELS,
            tm.accuracy(LOGITS, LABELS, "multiclass", num_classes=4, top_k=2),
        ),
        ({"type": "top_k_accuracy"}, None, LOGITS, LABELS, 1),
        (
            {"type": "binary_accuracy", "threshold": 0.7},
            BCE,
            LOGITS,
            TAGS,
            share((LOGITS.sigmoid() > 0.7) == TAGS),
        ),
        (
            {"type": "binary_accuracy"},
            None,
            LOGITS[:, :2],
            YES,
            share(LOGITS[:, :2].argmax(1) == YES),
        ),
        (
            {"type": "binary_accuracy", "from_logits": False},
            None,
            LOGIT.sigmoid(),
            YES,
            share((LOGIT[:, 0] > 0) == YES),
        ),
        (
            {"type": "f1"},
            None,
            LOGITS,
            LABELS,
            tm.f1_score(LOGITS, LABELS, "multiclass", num_classes=4, average="macro"),
        ),
        ({"type": "f1"}, BCE, LOGIT, YES, tm.f1_score(LOGIT[:, 0], YES, "binary")),
        (
            {"type": "f1", "average": "binary"},
            None,
            LOGITS[:, :2],
            YES,
            tm.f1_score(LOGITS[:, :2].argmax(1), YES, "binary"),
        ),
        (
            {"type": "f1", "average": "weighted"},
            BCE,
            LOGITS,
            TAGS,
            tm.f1_score(LOGITS, TAGS, "multilabel", num_labels=4, average="weighted"),
        ),
        (
            {"type": "auroc"},
            None,
            LOGITS,
            LABELS,
            tm.auroc(LOGITS, LABELS, "multiclass", num_classes=4),
        ),
        ({"type": "auroc"}, BCE, LOGIT, YES, tm.auroc(LOGIT[:, 0], YES, "binary")),
        ({"type": "auroc"}, BCE, LOGITS, TAGS, tm.auroc(LOGITS, TAGS, "multilabel", num_labels=4)),
        (
            {"type": "perplexity"},
            None,
            randn(40, 5, 4),
            TOKENS,
            F.cross_entropy(randn(40, 5, 4).mT, TOKENS).exp(),
        ),
        ({"type": "mae"}, None, LOGITS, NUMBERS, F.l1_loss(LOGITS, NUMBERS)),
        (
            {"type": "mae"},
            QUANTILES,
            LOGITS[:, :3],
            NUMBERS[:, 0],
            F.l1_loss(LOGITS[:, 2], NUMBERS[:, 0]),
        ),
        (
            {"type": "rmse"},
            None,
            LOGIT,
            NUMBERS[:, 0],
            F.mse_loss(LOGIT[:, 0], NUMBERS[:, 0]).sqrt(),
        ),
        ({"type": "r2"}, None, LOGITS, NUMBERS, tm.r2_score(LOGITS, NUMBERS)),
        (
            {"type": "r2"},
            None,
            LOGIT.double() + 1e4,
            NUMBERS[:, 0].double() + 1e4,
            tm.r2_score(LOGIT[:, 0], NUMBERS[:, 0]),
        ),
        ({"type": "coverage"}, None, LOGITS, NUMBERS, share(NUMBERS < LOGITS)),
        (
            {"type": "coverage"},
            QUANTILES,
            LOGITS[:, :3],
            NUMBERS[:, 0],
            share((LOGITS[:, 1] <= NUMBERS[:, 0]) & (NUMBERS[:, 0] <= LOGITS[:, 0])),
        ),
    ],
)
def test_merged_ranks_give_the_figure_of_the_whole(evaluator, loss, output, target, expected):
    found = merged(evaluator, output, target, loss)
    assert found == {evaluator["type"]: pytest.approx(float(expected), rel=1e-5)}


@pytest.mark.parametrize(
    ("make", "output", "target"),
    [
        (torchmetrics.PearsonCorrCoef, LOGITS[:, 0], NUMBERS[:, 0]),
        (torchmetrics.SpearmanCorrCoef, LOGITS[:, 0], NUMBERS[:, 0]),
        (torchmetrics.classification.BinaryAveragePrecision, LOGITS[:, 0].sigmoid(), YES),
        (lambda: 2 * torchmetrics.MeanAbsoluteError(), LOGITS, NUMBERS),
    ],
)
@pytest.mark.filterwarnings("ignore:Metric .* will save all targets")
def test_a_python_metric_is_merged_by_its_own_rules(make, output, target):
    whole = make()
    whole.update(output, target)
    found = merged(python(lambda: make(), name="mine"), output, target)
    assert found == {"mine": pytest.approx(whole.compute().item(), rel=1e-5)}


def test_a_metric_with_many_values_gives_a_series_for_each():
    config = {"type": "python", "factory": "torchmetrics:MeanSquaredError"}
    found = merged(config | {"args": {"num_outputs": 4}}, LOGITS, NUMBERS)
    errors = (LOGITS - NUMBERS).square().mean(0).tolist()
    assert found == pytest.approx({f"MeanSquaredError/{i}": x for i, x in enumerate(errors)})


def test_standardised_targets_are_scored_in_their_own_units():
    info = DataInfo(None, 2, None, target_scaling=((5.0, -5.0), (10.0, 100.0)))
    found = merged({"type": "mae"}, LOGITS[:, :2], NUMBERS[:, :2], info=info)
    errors = (LOGITS - NUMBERS)[:, :2].abs() * torch.tensor([10, 100])
    assert found["mae"] == pytest.approx(errors.mean().item())


def test_a_causal_models_logits_are_scored_against_the_next_label():
    evaluator, logits = build({"type": "perplexity"}), randn(40, 5, 4)
    evaluator.update(CausalLMOutput(logits=logits), mapping(TOKENS))
    expected = F.cross_entropy(logits[:, :-1].mT, TOKENS[:, 1:]).exp().item()
    assert evaluator.compute([evaluator.state()]) == {"perplexity": pytest.approx(expected)}


def test_reset_forgets_and_no_rows_give_nan():
    evaluator = build({"type": "r2"})
    evaluator.update(LOGITS, pair(NUMBERS))
    evaluator.reset()
    assert math.isnan(evaluator.compute([evaluator.state()])["r2"])
    evaluator.update(LOGITS[:1], pair(NUMBERS[:1]))
    assert math.isnan(evaluator.compute([evaluator.state()])["r2"])


@pytest.mark.parametrize(
    ("kind", "output", "target", "message"),
    [
        ("accuracy", LOGITS, LABELS + 1, "label 4 is out of range"),
        ("accuracy", LOGIT, NUMBERS[:, 0], "use `mae`, `rmse` or `r2`"),
        ("accuracy", LOGIT, LABELS, "target [23] is not a yes or a no"),
        ("binary_accuracy", LOGITS, LABELS, "the model has 4 classes"),
        ("top_k_accuracy", LOGIT, YES, "use `binary_accuracy`"),
        ("mae", LOGITS, LABELS, r"shape \(40, 4\) and the target has shape \(40,\)"),
    ],
)
def test_an_evaluator_that_does_not_suit_the_job_says_so(kind, output, target, message):
    with pytest.raises(JobError, match=rf"evaluators\.0: .*{message}"):
        build({"type": kind}).update(output, pair(target))


def test_each_series_knows_which_way_is_better():
    own = python(torchmetrics.R2Score, name="own")
    config = job(evaluators=[{"type": "f1", "name": "score"}, {"type": "rmse"}, own])
    series = ["score", "rmse", "own", "own/0", "loss"]
    assert [higher_is_better(config, name) for name in series] == [True, False, True, True, False]


def test_torchmetrics_leaves_transformers_unimported_and_importable():
    code = (
        "import sys, trainshed.components.metrics, importlib.util as u;"
        "print('transformers' in sys.modules, bool(u.find_spec('transformers')))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == ["False", str(bool(find_spec("transformers")))]
