import os
import pickle

import fsspec
import numpy as np
import pytest
import torch

from tests.support.data import OWN_MODEL, batching, load, whole
from trainshed_core.errors import JobError

X = np.arange(18, dtype=np.float32).reshape(6, 3)
Y = np.array([0, 1, 2, 0, 1, 2])


@pytest.fixture
def npz(tmp_path):
    def save(name="train", **arrays):
        np.savez_compressed(tmp_path / f"{name}.npz", **arrays)
        return tmp_path / f"{name}.npz"

    return save


@pytest.mark.parametrize("x", [X, X.astype(">f8"), np.asfortranarray(X), X.astype(np.uint16)])
def test_any_number_type_and_memory_order_gives_the_same_rows(tmp_path, npz, x):
    data = load(tmp_path, {"type": "npz", "train": npz(x=x, y=Y.astype(np.uint8)[:, None])})
    inputs, target = whole(data.train)
    torch.testing.assert_close(inputs, torch.tensor(X))
    torch.testing.assert_close(target, torch.tensor(Y))
    assert (data.info.input_shape, data.info.outputs) == ((3,), 3)


def test_byte_images_are_scaled_and_put_channels_first(tmp_path, npz):
    x = np.random.default_rng(0).integers(0, 256, (6, 5, 7, 3), dtype=np.uint8)
    data = load(tmp_path, {"type": "npz", "train": npz(x=x, y=Y)})
    assert torch.equal(whole(data.train)[0], torch.tensor(x).permute(0, 3, 1, 2) / 255)
    assert data.info.input_shape == (3, 5, 7)


def test_token_ids_reach_an_own_model_as_integers(tmp_path, npz):
    y = np.array([[1, 4, -100]] * 6)
    data = load(tmp_path, {"type": "npz", "train": npz(x=X.astype("i2"), y=y)}, model=OWN_MODEL)
    inputs, target = whole(data.train)
    assert inputs.dtype == torch.int64
    assert target.tolist() == y.tolist()


@pytest.mark.parametrize(
    ("y", "loss", "outputs", "classes", "expected"),
    [
        (Y, "mse", 1, None, Y.astype("f4")),
        (Y / 2, None, 1, None, (Y / 2).astype("f4")),
        (Y.astype(float), "cross_entropy", 3, ("0", "1", "2"), Y),
        (np.eye(3, dtype=int)[Y], "cross_entropy", 3, None, np.eye(3, dtype="f4")[Y]),
        (np.array(list("bcabca")), None, 3, ("a", "b", "c"), (Y + 1) % 3),
        (Y % 2 * 2 - 1, "hinge", 2, ("-1", "1"), Y % 2),
        (Y / 2, "bce_with_logits", 1, None, (Y / 2).astype("f4")),
        (Y == 1, None, 2, ("0", "1"), (Y == 1).astype(int)),
    ],
)
def test_the_loss_and_the_type_say_what_targets_are(
    tmp_path, npz, y, loss, outputs, classes, expected
):
    data = load(tmp_path, {"type": "npz", "train": npz(x=X, y=y)}, loss=loss and {"type": loss})
    assert (data.info.outputs, data.info.classes) == (outputs, classes)
    torch.testing.assert_close(whole(data.train)[1], torch.tensor(expected))


def test_the_ignored_label_is_no_class(tmp_path, npz):
    file = npz(x=X, y=np.array([0, 1, 255, 0, 1, 2]))
    loss = {"type": "cross_entropy", "ignore_index": 255}
    assert load(tmp_path, {"type": "npz", "train": file}, loss=loss).info.outputs == 3


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X[:0], "y": Y[:0]}, "holds no data"),
        ({"x": X, "y": Y[:5]}, r"6 rows of inputs \(x\) but 5"),
        ({"x": np.where(X == 13, np.nan, X), "y": Y}, "x has NaN in row 4"),
        ({"x": X.astype(float) * 1e300, "y": Y}, "infinite in float32"),
        ({"x": X, "y": Y - 1}, "row 0 has the label -1, which is out of range"),
        ({"x": X, "y": Y * 10**9}, "labels stop below"),
        ({"images": X, "labels": Y}, "no array `x`.*images, labels"),
        ({"x": X}, "no array `y`"),
        ({"x": X.astype(complex), "y": Y}, "complex128"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, npz, arrays, message):
    with pytest.raises(JobError, match=rf"data\.train \(train\.npz\).*{message}"):
        load(tmp_path, {"type": "npz", "train": npz(**arrays)})


@pytest.mark.parametrize(
    ("arrays", "message"),
    [({"x": X, "y": Y + 1}, "row 2 has the label 3"), ({"x": X[:, :2], "y": Y}, r"shape \[2\]")],
)
def test_validation_must_fit_the_training_rows(tmp_path, npz, arrays, message):
    data = {"type": "npz", "train": npz(x=X, y=Y), "validation": npz("other", **arrays)}
    with pytest.raises(JobError, match=rf"data\.validation.*{message}"):
        load(tmp_path, data)


def test_pickled_objects_are_never_loaded(tmp_path, npz):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    with pytest.raises(JobError, match="never loaded"):
        load(tmp_path, {"type": "npz", "train": npz(x=np.array([MakesAFolder()]), y=Y[:1])})
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(JobError, match=r"not an \.npz"):
        load(tmp_path, {"type": "npz", "train": tmp_path / "pickle.npz"})
    assert not (tmp_path / "unpickled").exists()


def test_a_missing_file_names_its_near_neighbour(tmp_path, npz):
    npz(x=X, y=Y)
    with pytest.raises(JobError, match=r'data\.train: cannot read.*did you mean "train\.npz"'):
        load(tmp_path, {"type": "npz", "train": tmp_path / "trian.npz"})


def test_a_held_out_share_is_seeded_and_shares_no_row(tmp_path, npz):
    config = {"type": "npz", "train": npz(x=np.arange(40.0), y=np.arange(40) % 2)}
    config["validation_fraction"] = 0.25

    def rows(source):
        return whole(source)[0].flatten().tolist()

    data = load(tmp_path, config)
    assert len(rows(data.validation)) == 10
    assert sorted(rows(data.train) + rows(data.validation)) == list(range(40))
    assert rows(load(tmp_path, config, seed=1).validation) != rows(data.validation)
    scored = load(tmp_path, config, data.fitted, operation="evaluation")
    assert rows(scored.validation) == rows(data.validation)


def test_inference_needs_neither_the_training_file_nor_targets(tmp_path, npz):
    config = {"type": "npz", "train": npz(x=X, y=Y), "predict": npz("new", x=X[:2])}
    fitted = load(tmp_path, config).fitted
    config["train"].unlink()
    data = load(tmp_path, config, fitted, operation="inference")
    assert (data.train, data.predict.rows, data.info.outputs) == (None, 2, 3)


def test_a_model_that_changes_its_input_leaves_the_data_alone(tmp_path, npz):
    source = load(tmp_path, {"type": "npz", "train": npz(x=X, y=Y)}).train
    next(source.local_batches(batching(), 0)).batches[0].args[0].zero_()
    assert torch.equal(whole(source)[0], torch.tensor(X))


def test_a_file_is_decoded_once_for_each_version(tmp_path, npz):
    config = {"type": "npz", "train": npz(x=X, y=Y)}
    load(tmp_path, config)
    load(tmp_path, config)
    assert len(list(tmp_path.glob("cache/*/x.npy"))) == 1
    npz(x=X[:3], y=Y[:3])
    assert load(tmp_path, config).train.rows == 3


def test_an_upload_is_decoded_once_for_all_attempts(tmp_path, npz):
    for attempt in "ab":
        (folder := tmp_path / attempt / "uploads" / ("0" * 64)).mkdir(parents=True)
        load(tmp_path, {"type": "npz", "train": npz(x=X, y=Y).rename(folder / "train.npz")})
    assert len(list(tmp_path.glob("cache/*/x.npy"))) == 1


@pytest.mark.parametrize(
    ("y", "loss", "outputs"), [(Y % 2, None, 3), (Y * 2, None, 5), (Y, {"type": "mse"}, 1)]
)
def test_fine_tuning_keeps_the_classes_only_where_the_new_rows_fit(tmp_path, npz, y, loss, outputs):
    fitted = load(tmp_path, {"type": "npz", "train": npz(x=X, y=Y)}).fitted
    job = {"init_from": {"job": "a", "weights_only": True}, "loss": loss}
    data = load(tmp_path, {"type": "npz", "train": npz("new", x=X, y=y)}, fitted, **job)
    assert data.info.outputs == outputs


def test_a_composite_loss_and_a_given_width_count_too(tmp_path, npz):
    config = {"type": "npz", "train": npz(x=X, y=Y)}
    terms = [
        {"name": "fit", "loss": {"type": "mse"}},
        {"name": "l2", "loss": {"type": "l2_penalty"}},
    ]
    assert load(tmp_path, config, loss={"type": "composite", "terms": terms}).info.classes is None
    config["validation"] = npz("other", x=X, y=Y + 2)
    assert load(tmp_path, config, model={"type": "mlp", "outputs": 5}).info.outputs == 5


def test_a_url_is_fetched_again_when_it_changes(tmp_path, npz):
    url = f"memory://{tmp_path.name}/train.npz"
    with pytest.raises(JobError, match="nothing to read at memory://"):
        load(tmp_path, {"type": "npz", "train": url})
    for rows in (6, 3):
        with fsspec.open(url, "wb") as file:
            file.write(npz(x=X[:rows], y=Y[:rows]).read_bytes())
        assert load(tmp_path, {"type": "npz", "train": url}).train.rows == rows


@pytest.mark.parametrize(
    "job", [{}, {"operation": "evaluation"}, {"init_from": {"job": "j", "weights_only": True}}]
)
def test_a_model_keeps_its_held_out_rows_under_another_seed(tmp_path, job):
    np.savez(tmp_path / "a.npz", x=np.arange(40.0), y=np.arange(40) % 2)
    config = {"type": "npz", "train": tmp_path / "a.npz", "validation_fraction": 0.25}
    first = load(tmp_path, config)
    held_out = whole(first.validation)[0].tolist()
    later = load(tmp_path, config, first.fitted, seed=1, **job)
    assert whole(later.validation)[0].tolist() == held_out
    assert whole(load(tmp_path, config, seed=1).validation)[0].tolist() != held_out
