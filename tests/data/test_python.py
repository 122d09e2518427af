import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from tests.support.data import OWN_MODEL, load, whole
from trainshed.data.array_source import ArraySource
from trainshed_core.errors import JobError

X, Y = torch.arange(12.0).reshape(6, 2), torch.tensor([0, 1, 0, 1, 0, 3])
PAIRS = list(zip(X, Y, strict=True))


class Stream(IterableDataset):
    def __iter__(self):
        while True:
            yield from PAIRS


@pytest.fixture
def load_made(tmp_path, monkeypatch):
    def run(made, data=None, **job):
        factory = made if callable(made) else lambda: made
        monkeypatch.setitem(sys.modules, "made_rows", SimpleNamespace(make=factory))
        return load(
            tmp_path, {"type": "python", "factory": "made_rows:make", **(data or {})}, **job
        )

    return run


@pytest.mark.parametrize("dataset", [TensorDataset(X, Y), PAIRS, Stream()])
def test_a_built_in_model_is_sized_from_any_dataset(load_made, dataset):
    info = load_made(dataset, iterations=1).info
    assert (info.input_shape, info.outputs) == ((2,), 4)


def test_tensors_and_subsets_of_them_take_the_quick_source(load_made):
    source = load_made(Subset(Subset(TensorDataset(X, Y), [5, 3, -5]), [2, 0])).train
    assert isinstance(source, ArraySource)
    assert torch.equal(whole(source)[0], X[[1, 5]])


@pytest.mark.parametrize("index", [6, -7])
def test_a_subset_that_reaches_past_its_dataset_does_not_wrap_around(load_made, index):
    with pytest.raises(JobError, match=f"the index {index}, and its dataset has only 6 rows"):
        load_made(Subset(TensorDataset(X, Y), [0, index]))


@pytest.mark.parametrize(("evaluators", "outputs"), [(["mae"], 1), (["mae", "accuracy"], 4)])
def test_evaluators_say_whether_integers_are_classes(load_made, evaluators, outputs):
    data = load_made(TensorDataset(X, Y), evaluators=[{"type": each} for each in evaluators])
    assert (data.info.outputs, data.info.classes is None) == (outputs, outputs == 1)


def test_a_subclass_of_tensor_dataset_keeps_its_own_rows(load_made):
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * X[index], Y[index]

    assert torch.equal(whole(load_made(Doubled(X, Y)).train)[0], 2 * X)


def test_a_mapping_gives_splits_collate_and_class_names(load_made):
    made = {"train": [1, 2, 3], "validation": [4], "classes": ["no", "yes"]}
    made["collate"] = lambda rows: (torch.tensor(rows) * 10, torch.tensor(rows) % 2)
    data = load_made(made, model=OWN_MODEL)
    assert whole(data.train)[0].tolist() == [10, 20, 30]
    assert whole(data.validation)[0].tolist() == [40]
    assert data.info.classes == ("no", "yes")


def test_an_own_model_must_have_outputs_for_the_validation_labels(load_made):
    made = {"train": TensorDataset(X, Y), "validation": TensorDataset(X, Y + 2)}
    assert load_made(made, model=OWN_MODEL).info.outputs == 6


def test_a_share_of_a_dataset_is_held_out(load_made):
    data = load_made(PAIRS, {"validation_fraction": 0.34})
    train, held = whole(data.train)[0], whole(data.validation)[0]
    assert (len(held), sorted([*train.tolist(), *held.tolist()])) == (2, X.tolist())


def test_a_file_field_is_passed_to_the_factory(load_made, tmp_path):
    torch.save(X[:2], tmp_path / "new.pt")
    data = load_made(
        lambda predict: {"train": PAIRS, "predict": TensorDataset(torch.load(predict))},
        {"predict": tmp_path / "new.pt"},
        operation="inference",
    )
    assert torch.equal(whole(data.predict)[0], X[:2])


@pytest.mark.parametrize(
    ("made", "message"),
    [
        ([], "is empty"),
        (None, "must return a dataset"),
        (5, "of type int"),
        (Stream(), "needs `iterations`"),
        (iter(PAIRS), "only once"),
        ((X, Y), r"TensorDataset\(\*tensors\)"),
        (DataLoader(PAIRS), "return its dataset"),
        ({"train": PAIRS, "validaton": PAIRS}, 'did you mean "validation"'),
        ({"validation": PAIRS}, "mapping with `train`"),
        (TensorDataset(X / X, Y), "NaN in row 0"),
        (TensorDataset(X, -Y), "row 1 has the label -1"),
        ({"train": PAIRS, "validation": TensorDataset(X, Y + 1)}, "row 5 has the label 4"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(load_made, made, message):
    with pytest.raises(JobError, match=message):
        load_made(made)
