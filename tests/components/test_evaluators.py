import math
import subprocess
import sys

import pytest
import torch
import torchmetrics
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
from trainshed.components.evaluators import build_evaluators, higher_is_better
from trainshed.data.base import DataInfo
from trainshed.listeners.build import build_listeners
from trainshed.task.resolver import TaskResolver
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
    config = job(model=OWN_MODEL, evaluators=[evaluator], loss=loss)
    return build_evaluators(config, TaskResolver(config, torch.nn.Identity(), info), CPU)[0]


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
            {"type": "cross_entropy"},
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
        ("accuracy", LOGITS, NUMBERS, "the task is regression"),
        ("accuracy", LOGIT + 9, YES.float(), "trained to give plain numbers.*`task.outputs`"),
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
    series = ["score", "rmse", "own", "own/0", "loss", "val_loss", "word_error"]
    assert [name for name in series if higher_is_better(config, name)] == ["score", "own", "own/0"]


@pytest.mark.parametrize("metric", ["pearson", "bleu"])
def test_a_series_of_unknown_direction_needs_a_mode(metric):
    keys = {"evaluators": [python(torchmetrics.PearsonCorrCoef, name="pearson")]}
    stop = {"type": "early_stopping", "metric": metric}
    with pytest.raises(JobError, match=r"listeners\.0\.mode: .* set `mode`"):
        build_listeners(job(listeners=[stop], **keys))
    config = job(listeners=[stop], checkpoints={"best": {"metric": metric, "mode": "max"}}, **keys)
    assert build_listeners(config)[-1].mode == "max"


def test_built_in_evaluators_load_neither_torchmetrics_nor_transformers():
    code = (
        "import sys, trainshed.components.evaluators;"
        "sys.exit(bool({'torchmetrics', 'transformers'} & sys.modules.keys()))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("kind", ["auroc", "f1"])
def test_a_class_without_rows_does_not_lower_a_perfect_score(kind):
    labels = LABELS % 3
    assert merged({"type": kind}, 9.0 * F.one_hot(labels, 4), labels) == {kind: 1}
    tags = F.one_hot(labels, 4)
    assert merged({"type": kind}, 9.0 * tags - 4, tags, BCE) == {kind: 1}


def test_auroc_counts_a_tie_as_half_and_needs_both_classes():
    rounded = LOGIT.round()
    expected = tm.auroc(rounded[:, 0], YES, "binary").item()
    assert merged({"type": "auroc"}, rounded, YES, BCE) == {"auroc": pytest.approx(expected)}
    assert math.isnan(merged({"type": "auroc"}, LOGIT, YES * 0, BCE)["auroc"])


def test_r2_is_exact_for_targets_far_from_zero_and_very_near_it():
    expected = tm.r2_score(LOGITS.double(), NUMBERS.double()).item()
    for scale, offset in [(1, 1e9), (1e-6, 0)]:
        output, target = (each.double() * scale + offset for each in (LOGITS, NUMBERS))
        assert merged({"type": "r2"}, output, target)["r2"] == pytest.approx(expected, rel=1e-5)


# Torchmetrics would take the first row, which is alone in its batch, for probabilities.
SMALL_FIRST = torch.cat([torch.tensor([[0.3, 0.1, 0.2, 0.9]]), LOGITS[1:]])
OF_CLASSES = torchmetrics.classification


@pytest.mark.parametrize(
    ("make", "loss", "output", "target", "given"),
    [
        (OF_CLASSES.BinaryRecall, BCE, LOGIT, YES * 0 + 1, LOGIT[:, 0].sigmoid()),
        (OF_CLASSES.BinaryPrecision, BCE, LOGIT[:, 0], YES, LOGIT[:, 0].sigmoid()),
        (OF_CLASSES.BinaryRecall, None, LOGITS[:, :2], YES, LOGITS[:, :2].softmax(1)[:, 1]),
        (
            lambda: 2 * OF_CLASSES.MultilabelAccuracy(4),
            BCE,
            SMALL_FIRST,
            TAGS,
            SMALL_FIRST.sigmoid(),
        ),
        (
            lambda: OF_CLASSES.MulticlassCalibrationError(4),
            {"type": "cross_entropy"},
            SMALL_FIRST,
            LABELS,
            SMALL_FIRST.softmax(1),
        ),
        (
            lambda: OF_CLASSES.MulticlassRecall(2),
            BCE,
            LOGIT,
            YES,
            torch.cat([0 * LOGIT, LOGIT], 1).softmax(1),
        ),
        (
            lambda: OF_CLASSES.MulticlassRecall(4, ignore_index=-100),
            None,
            randn(40, 5, 4),
            TOKENS,
            randn(40, 5, 4).mT,
        ),
        (
            lambda: OF_CLASSES.MulticlassExactMatch(4, ignore_index=-100),
            None,
            randn(40, 5, 4),
            TOKENS,
            randn(40, 5, 4).mT,
        ),
        (torchmetrics.MeanAbsoluteError, None, LOGIT, NUMBERS[:, 0], LOGIT[:, 0]),
    ],
)
def test_torchmetrics_get_the_shapes_and_probabilities_that_they_take(
    make, loss, output, target, given
):
    whole = make()
    whole.update(given, target)
    found = merged(python(lambda: make(), name="mine"), output, target, loss)
    assert found == {"mine": pytest.approx(whole.compute().item(), rel=1e-5)}


class Extremes(torchmetrics.Metric):
    """States of every kind of reduction."""

    def __init__(self):
        super().__init__()
        self.add_state("top", torch.tensor(-math.inf), "max")
        self.add_state("low", torch.tensor(math.inf), lambda parts: parts.amin(0))
        self.add_state("seen", torch.empty(0), "cat")
        self.add_state("rows", [], "cat")

    def update(self, output, target):
        self.top, self.low = self.top.max(output.max()), self.low.min(output.min())
        self.seen = torch.cat([self.seen, output[:, 0]])
        self.rows.append(output)

    def compute(self):
        return [self.top, self.low, self.seen[-1], len(torch.cat(self.rows))]


def test_a_metric_of_the_jobs_own_gets_the_outputs_as_they_are():
    expected = [LOGITS.max().item(), LOGITS.min().item(), LOGITS[-1, 0].item(), 40]
    assert list(merged(python(Extremes), LOGITS, LABELS).values()) == expected
