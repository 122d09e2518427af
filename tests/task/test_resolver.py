import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.components import UNKNOWN, job, python, randint, randn
from tests.support.tasks import Parts
from trainshed.components.models import build_model
from trainshed.data.base import Batch, DataInfo
from trainshed.task.resolver import TaskResolver
from trainshed_core.errors import JobError

X, YES, LABELS = randn(30, 4), randint(2, 30), randint(3, 30)
TWO, THREE = DataInfo((4,), 2, ("no", "yes")), DataInfo((4,), 3, ("a", "b", "c"))
FRAUD = DataInfo((4,), 2, ("fraud", "legit"))
ACCURACY = [{"type": "accuracy"}]
ENTROPY, BCE = {"type": "cross_entropy"}, {"type": "bce_with_logits"}
RELEASED = {"outputs": 2}
"""What version 0.1.0 stored has no task."""


class Ending(nn.Module):
    """A layer, and then any function."""

    def __init__(self, layer, function=lambda x: x):
        super().__init__()
        self.layer, self.function = layer, function
        for seed, parameter in enumerate(layer.parameters()):
            parameter.data = randn(*parameter.shape, seed=seed + 5)

    def forward(self, x, labels=None):
        return self.function(self.layer(x))


def pair(x, y):
    return Batch((x,), {}, y, len(y))


def data(**keys):
    return {"type": "npz", "train": "train.npz", "validation": "validation.npz", **keys}


def own_bce():
    return lambda output, target: F.binary_cross_entropy(output.flatten(), target.float())


@pytest.mark.parametrize(
    "sigmoid",
    [nn.Sigmoid(), torch.sigmoid, lambda x: x.sigmoid().squeeze(1).clamp(1e-9, 1).clone()],
)
@pytest.mark.parametrize("loss", [None, python(own_bce), python(nn.BCELoss)])
def test_a_model_that_ends_in_a_sigmoid_gets_no_second_one(sigmoid, loss):
    model = Ending(nn.Linear(4, 1), sigmoid)
    chances = model(X).flatten()
    assert Parts(model, TWO, loss=loss, evaluators=ACCURACY).score(pair(X, YES)) == pytest.approx(
        {
            "loss": F.binary_cross_entropy(chances, YES.float()).item(),
            "accuracy": ((chances > 0.5) == YES).float().mean().item(),
        }
    )


@pytest.mark.parametrize(
    ("function", "outputs"),
    [
        (nn.Softmax(1), "probabilities"),
        (lambda x: x.exp() / x.exp().sum(1, keepdim=True), "probabilities"),
        (nn.LogSoftmax(1), "log_probabilities"),
        (lambda x: x.softmax(1).log(), "log_probabilities"),
    ],
)
def test_a_model_that_ends_in_a_softmax_gets_no_second_one(function, outputs):
    model = Ending(nn.Linear(4, 3), function)
    parts = Parts(model, THREE, evaluators=[{"type": "perplexity"}])
    loss = F.cross_entropy(model.layer(X), LABELS)
    expected = {"loss": loss.item(), "perplexity": loss.exp().item()}
    assert parts.score(pair(X, LABELS)) == pytest.approx(expected, rel=1e-5)
    assert parts.task.outputs == outputs


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "hide", [torch.jit.script, lambda m: torch.compile(m, backend="aot_eager")]
)
def test_a_sigmoid_that_cannot_be_watched_is_never_taken_for_logits(hide):
    model = hide(nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()))
    with pytest.raises(JobError, match=r"task\.outputs"):
        Parts(model, TWO).score(pair(X, YES))


def test_logits_between_0_and_1_are_still_logits():
    model = nn.Sequential(nn.Sigmoid(), nn.Linear(4, 1))
    nn.init.constant_(model[1].weight, 0.05), nn.init.zeros_(model[1].bias)
    parts = Parts(model, TWO, evaluators=ACCURACY)
    assert parts.score(pair(X, YES))["accuracy"] == pytest.approx(YES.float().mean().item())
    assert parts.task.outputs == "logits"


def test_a_loss_for_logits_after_a_sigmoid_asks_which_is_meant():
    model, loss = Ending(nn.Linear(4, 1), torch.sigmoid), BCE | {"pos_weight": 3}
    with pytest.raises(JobError, match=r"task\.outputs: probabilities"):
        Parts(model, TWO, loss=loss).score(pair(X, YES))
    for outputs, logits in [("probabilities", model.layer(X)), ("logits", model(X))]:
        found = Parts(model, TWO, loss=loss, task={"outputs": outputs}).score(pair(X, YES))
        expected = F.binary_cross_entropy_with_logits(
            logits[:, 0], YES.float(), pos_weight=torch.tensor(3.0)
        )
        assert found["loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_outputs_that_cannot_be_told_are_refused_only_by_what_needs_to_know():
    model = Ending(nn.Linear(4, 1), lambda x: 1 / (1 + (-x).exp()))
    Parts(model, TWO, loss=python(own_bce)).score(pair(X, YES))
    with pytest.raises(JobError, match=r"evaluators\.0: .*task\.outputs"):
        Parts(model, TWO, loss=python(own_bce), evaluators=ACCURACY).score(pair(X, YES))
    told = [*ACCURACY, {"type": "accuracy", "name": "told", "from_logits": False}]
    found = Parts(model, TWO, loss=python(own_bce), evaluators=told).score(pair(X, YES))
    assert found["accuracy"] == found["told"]


@pytest.mark.parametrize("loss", [None, ENTROPY])
@pytest.mark.parametrize(
    ("model", "x", "classes_second"),
    [
        (Ending(nn.Conv1d(2, 4, 1)), randn(6, 2, 4), True),
        (Ending(nn.Conv2d(2, 4, 1), torch.relu), randn(6, 2, 4, 4), True),
        (Ending(nn.Embedding(4, 4), lambda x: x.mT.contiguous() / 2), randint(4, 6, 4), True),
        (Ending(nn.Linear(2, 4), lambda x: x.permute(0, 2, 1)), randn(6, 4, 2), True),
        (Ending(nn.Embedding(4, 4)), randint(4, 6, 4), False),
    ],
)
def test_the_class_axis_is_found_where_the_shapes_allow_both(model, x, classes_second, loss):
    logits = model(x) if classes_second else model(x).mT
    y = randint(4, 6, *logits.shape[2:], seed=1)
    assert Parts(model, loss=loss, evaluators=ACCURACY).score(pair(x, y)) == pytest.approx(
        {
            "loss": F.cross_entropy(logits, y).item(),
            "accuracy": (logits.argmax(1) == y).float().mean().item(),
        }
    )


def test_a_class_axis_that_cannot_be_told_is_asked_for_once_and_then_stored():
    model = Ending(nn.Linear(4, 16), lambda x: x.view(-1, 4, 4))
    batch = pair(X, randint(4, 30, 4))
    with pytest.raises(JobError, match=r"loss: .*Set `task\.class_axis`"):
        Parts(model).score(batch)
    expected = {"loss": pytest.approx(F.cross_entropy(model(X), batch.target).item())}
    told = Parts(model, task={"class_axis": 1})
    assert told.score(batch) == expected
    assert Parts(model, before=told.fitted, operation="evaluation").score(batch) == expected
    assert Parts(model, before=told.fitted, resumed=True).score(batch) == expected
    as_trained = F.cross_entropy(model(X).mT, batch.target).item()
    assert Parts(model, before=RELEASED).score(batch) == {"loss": pytest.approx(as_trained)}


def test_the_class_axis_of_the_first_batch_holds_for_a_square_one():
    outputs, labels = [randn(6, 4, 7), randn(6, 4, 4)], [randint(4, 6, 7), randint(4, 6, 4)]
    found = Parts(nn.Identity()).score(*map(pair, outputs, labels))
    expected = F.cross_entropy(torch.cat(outputs, 2), torch.cat(labels, 1))
    assert found["loss"] == pytest.approx(expected.item())


def test_soft_labels_show_the_class_axis():
    logits, soft = randn(6, 3, 5), randn(6, 3, 5, seed=1).softmax(1)
    found = Parts(nn.Identity(), loss=ENTROPY).score(pair(logits, soft))
    assert found["loss"] == pytest.approx(F.cross_entropy(logits, soft).item())


@pytest.mark.parametrize(
    "keys",
    [
        {"loss": BCE | {"pos_weight": 5}},
        {"loss": python(lambda: nn.BCEWithLogitsLoss(pos_weight=torch.tensor(5.0)))},
        {"evaluators": [{"type": "f1"}]},
        {"evaluators": [{"type": "binary_accuracy", "threshold": 0.2}]},
        {"evaluators": [{"type": "python", "factory": "torchmetrics.classification:BinaryRecall"}]},
    ],
)
def test_what_depends_on_the_positive_class_asks_for_it(keys):
    with pytest.raises(JobError, match=r'`data\.positive_class` to "fraud" or "legit"'):
        Parts(nn.Identity(), FRAUD, **keys).score(pair(X[:, :1], YES))


@pytest.mark.parametrize(
    ("classes", "positive"),
    [
        (("0", "1"), 1),
        (("False", "True"), 1),
        (("not_spam", "spam"), 1),
        (("Yes", "no"), None),
        (("fraud", "not fraud"), None),
        (("1", "2"), None),
    ],
)
def test_only_names_that_say_so_make_a_class_positive(classes, positive):
    symmetric = [*ACCURACY, {"type": "auroc"}]
    parts = Parts(nn.Identity(), DataInfo((1,), 2, classes), evaluators=symmetric)
    parts.score(pair(X[:, :1], YES))
    assert parts.task.positive_class == positive


def f1(chosen, actual):
    return (2 * (chosen & actual).sum() / (chosen.sum() + actual.sum())).item()


def test_the_one_output_stands_for_the_positive_class_and_keeps_its_meaning():
    logit, is_fraud = X[:, 0], YES == 0
    keys = {"loss": BCE | {"pos_weight": 5}, "evaluators": [{"type": "f1"}]}

    def figures(logit, actual):
        weight = torch.tensor(5.0)
        loss = F.binary_cross_entropy_with_logits(logit, actual.float(), pos_weight=weight)
        return pytest.approx({"loss": loss.item(), "f1": f1(logit > 0, actual)})

    def score(before, **given):
        parts = Parts(nn.Identity(), FRAUD, before, data=data(**given), **keys)
        return parts.score(pair(logit, YES)), parts.fitted

    found, fitted = score(None, positive_class="Fraud")
    assert found == score(fitted)[0] == figures(logit, is_fraud)
    assert score(fitted, positive_class="legit")[0] == figures(-logit, ~is_fraud)
    assert score(RELEASED)[0] == figures(logit, ~is_fraud)
    assert score(RELEASED, positive_class="fraud")[0] == figures(-logit, is_fraud)


def test_of_two_outputs_the_positive_one_is_scored():
    evaluators = [{"type": "f1", "average": "binary"}]
    parts = Parts(nn.Identity(), FRAUD, data=data(positive_class="fraud"), evaluators=evaluators)
    expected = {
        "loss": F.cross_entropy(X[:, :2], YES).item(),
        "f1": f1(X[:, 0] > X[:, 1], YES == 0),
    }
    assert parts.score(pair(X[:, :2], YES)) == pytest.approx(expected)


@pytest.mark.parametrize(("info", "words"), [(FRAUD, '"frod" is not a class'), (THREE, "has 3")])
def test_a_positive_class_that_cannot_be_one_is_refused(info, words):
    with pytest.raises(JobError, match=rf"data\.positive_class: .*{words}"):
        Parts(nn.Identity(), info, data=data(positive_class="frod"))


def test_rows_of_several_whole_number_labels_are_multilabel():
    tags = randint(2, 30, 4)
    parts = Parts(nn.Identity(), DataInfo((4,), 2, ("0", "1")), evaluators=ACCURACY)
    assert parts.score(pair(X, tags)) == pytest.approx(
        {
            "loss": F.binary_cross_entropy_with_logits(X, tags.float()).item(),
            "accuracy": ((X > 0) == tags).float().mean().item(),
        }
    )
    assert (parts.task.kind, parts.task.classes) == ("multilabel", None)


def test_labels_that_only_began_as_one_hot_are_refused():
    parts = Parts(nn.Identity(), loss=python(lambda: F.mse_loss), evaluators=ACCURACY)
    with pytest.raises(JobError, match=r"task\.kind: multilabel"):
        parts.score(pair(X[:4], torch.eye(4)), pair(X, randint(2, 30, 4).float()))


class Trailing(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, logits, labels):
        return logits, self.loss(logits, labels)


def test_a_loss_may_come_after_the_logits():
    batch = Batch((), {"logits": X, "labels": LABELS}, LABELS, 30)
    found = Parts(Trailing(F.cross_entropy), evaluators=ACCURACY).score(batch)
    assert found["loss"] == pytest.approx(F.cross_entropy(X, LABELS).item())
    assert found["accuracy"] == pytest.approx((X.argmax(1) == LABELS).float().mean().item())
    penalty = Trailing(lambda logits, labels: logits.square().mean())
    with pytest.raises(JobError, match=r"Set `loss: \{type: model\}`"):
        Parts(penalty).score(batch)
    found = Parts(penalty, loss={"type": "model"}).score(batch)
    assert found["loss"] == pytest.approx(X.square().mean().item())


def test_ranks_that_read_their_first_batches_differently_are_refused():
    ranks = [
        Parts(nn.Identity(), loss=python(lambda: F.mse_loss), evaluators=ACCURACY) for _ in "ab"
    ]
    ranks[0].score(pair(X[:4], torch.eye(4)))
    ranks[1].score(pair(X, randint(2, 30, 4).float()))
    ranks[0].tasks.check_ranks(lambda own: [own, None])
    with pytest.raises(JobError, match=r"task\.kind: .* multiclass and multilabel"):
        ranks[0].tasks.check_ranks(lambda own: [own, ranks[1].fitted["task"]])


def test_the_task_is_printed_once(capsys):
    Parts(nn.Identity(), FRAUD, data=data(positive_class="fraud")).score(*[pair(X[:, 0], YES)] * 2)
    assert capsys.readouterr().out == (
        "Task: binary; loss bce_with_logits; 2 classes (fraud, legit); positive class fraud; "
        "the output stands for fraud; outputs logits; ignored label -100\n"
    )


def test_the_ignored_label_can_be_set_for_the_default_loss():
    parts = Parts(nn.Identity(), task={"ignore_index": 2}, evaluators=ACCURACY)
    assert parts.score(pair(X, LABELS)) == pytest.approx(
        {
            "loss": F.cross_entropy(X, LABELS, ignore_index=2).item(),
            "accuracy": (X.argmax(1) == LABELS)[LABELS != 2].float().mean().item(),
        }
    )


def test_a_lightning_module_is_pointed_to_scripts():
    from lightning import LightningModule

    class Classifier(LightningModule):
        pass

    with pytest.raises(JobError, match=r"LightningModule.*`script` job"):
        build_model(job(model=python(Classifier)), UNKNOWN)


def test_classes_that_the_data_never_counted_still_get_probabilities():
    trained = Parts(nn.Identity())
    trained.score(pair(X, LABELS))
    config = job(model=python(nn.Identity), operation="inference", data=data(predict="new.npz"))
    for before in (trained.fitted, RELEASED | {"labelled": True}):
        tasks = TaskResolver(config, nn.Identity(), UNKNOWN, before=before)
        assert tasks.resolve(X, Batch((X,), {}, None, 30)).kind == "multiclass"


def scaled(width):
    return DataInfo((4,), width, None, ((100.0,) * width, (5.0,) * width))


@pytest.mark.parametrize(
    ("width", "info", "loss", "target", "evaluators"),
    [
        (1, scaled(1), "mse", randn(30, 1), ["mae", "r2"]),
        (3, scaled(3), "mse", randn(30, 3), ["mae", "r2"]),
        (3, THREE, "cross_entropy", LABELS, ["accuracy", "f1"]),
        (1, TWO, "bce_with_logits", YES, ["accuracy", "auroc"]),
        (3, UNKNOWN, "bce_with_logits", randint(2, 30, 3), ["f1", "auroc"]),
    ],
)
def test_a_squeezed_batch_of_one_row_scores_as_any_other(width, info, loss, target, evaluators):
    keys = {"loss": {"type": loss}, "evaluators": [{"type": each} for each in evaluators]}
    plain, squeezing = (
        Ending(nn.Linear(4, width), last) for last in (nn.Identity(), torch.squeeze)
    )
    batches = [pair(X[rows], target[rows]) for rows in (slice(1), slice(1, 29), slice(29, 30))]
    expected = Parts(plain, info, **keys).score(pair(X, target))
    assert Parts(squeezing, info, **keys).score(*batches) == pytest.approx(expected, rel=1e-5)


def test_the_squeezed_prediction_for_one_row_is_not_taken_for_the_loss():
    model, y = Ending(nn.Linear(4, 1), torch.squeeze), randn(30)
    with pytest.raises(JobError, match=r"prediction for one row.*type: model"):
        Parts(model).score(pair(X[:1], y[:1]))
    trained = Parts(model)
    trained.score(pair(X, y))
    found = Parts(model, before=trained.fitted).score(pair(X[:1], y[:1]))
    assert found == pytest.approx({"loss": (model(X[:1]) - y[0]).square().item()})
