import shutil
import sys
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from tests.support.data import global_batches, load, whole
from trainshed.data import image_folder
from trainshed_core.errors import JobError


def save(path, color, mode="RGB", size=(6, 4)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, color).save(path)


def noisy():
    return lambda image: torch.tensor(np.array(image)).permute(2, 0, 1) + torch.rand(())


def halved():
    return lambda image: image.reduce(2)


@pytest.fixture
def pets(tmp_path):
    for index in range(2):
        save(tmp_path / f"pets/cat/{index}.png", "red")
        save(tmp_path / f"pets/dog/more/{index}.BMP", "blue")
    return tmp_path / "pets"


@pytest.fixture
def transforms(monkeypatch):
    monkeypatch.setitem(sys.modules, "transforms", SimpleNamespace(noisy=noisy, halved=halved))


@pytest.mark.parametrize("packing", [None, "zip", "gztar", "not cached"])
def test_folders_are_classes_and_stray_files_are_skipped(tmp_path, pets, monkeypatch, packing):
    for stray in ["cat/._0.png", "cat/notes.txt", "README.md", "__MACOSX/a.png", ".git/a.png"]:
        (pets / stray).parent.mkdir(exist_ok=True)
        (pets / stray).write_text("no image")
    if packing == "not cached":
        monkeypatch.setattr(image_folder, "MAX_DECODED_BYTES", 0)
    elif packing:
        pets = shutil.make_archive(tmp_path / "packed", packing, tmp_path, "pets")
    data = load(tmp_path, {"type": "image_folder", "train": pets})
    inputs, target = whole(data.train)
    assert (data.info.classes, data.info.input_shape) == (("cat", "dog"), (3, 4, 6))
    assert inputs.mean(dim=(2, 3)).tolist() == [[1, 0, 0]] * 2 + [[0, 0, 1]] * 2
    assert target.tolist() == [0, 0, 1, 1]


def test_mixed_modes_and_sizes_become_one(tmp_path, pets):
    save(pets / "cat/2.png", 51, "L", size=(30, 9))
    save(pets / "cat/3.png", 0x3333, "I;16", size=(2, 2))
    save(pets / "cat/4.png", (9, 9, 9, 0), "RGBA")
    inputs, _ = whole(load(tmp_path, {"type": "image_folder", "train": pets}).train)
    assert inputs.shape == (7, 3, 4, 6)
    torch.testing.assert_close(inputs[2:5].mean(dim=(1, 2, 3)), torch.tensor([0.2, 0.2, 1]))


def test_photos_are_turned_upright_and_gray_ones_have_one_channel(tmp_path):
    image, exif = Image.new("L", (32, 16)), Image.Exif()
    image.paste(255, (0, 0, 16, 16))
    exif[ExifTags.Base.Orientation] = 6
    for name in "ab":
        (tmp_path / "photos" / name).mkdir(parents=True)
        image.save(tmp_path / "photos" / name / "0.jpg", exif=exif)
    inputs, _ = whole(load(tmp_path, {"type": "image_folder", "train": tmp_path / "photos"}).train)
    assert inputs.shape == (2, 1, 32, 16)
    assert inputs[0, 0, :, 0].round().tolist() == [1] * 16 + [0] * 16


@pytest.mark.usefixtures("transforms")
def test_held_out_images_get_the_validation_transform(tmp_path, pets):
    config = {"type": "image_folder", "train": pets, "size": [8, 4], "validation_fraction": 0.25}
    config |= {"transform": "transforms:noisy", "validation_transform": "transforms:halved"}
    data = load(tmp_path, config)
    assert whole(data.train)[0].shape == (3, 3, 8, 4)
    assert global_batches(data.train, 3, ranks=2) == global_batches(data.train, 3)
    held, _ = whole(data.validation)
    assert (held.shape, held.unique().tolist()) == ((1, 3, 4, 2), [0, 1])


def test_predictions_name_their_files_and_need_no_training_images(tmp_path, pets):
    config = {"type": "image_folder", "train": pets, "predict": tmp_path / "new"}
    fitted = load(tmp_path, config).fitted
    shutil.rmtree(pets)
    save(tmp_path / "new/b.png", 0, "L", size=(50, 50))
    save(tmp_path / "new/a/c.png", "red")
    data = load(tmp_path, config, fitted, operation="inference")
    assert whole(data.predict)[0].shape == (2, 3, 4, 6)
    data.write_predictions([torch.eye(2)], tmp_path)
    lines = (tmp_path / "predictions.csv").read_text().splitlines()
    assert [line.split(",")[:2] for line in lines[1:]] == [["a/c.png", "cat"], ["b.png", "dog"]]


def test_a_changed_image_is_decoded_again(tmp_path, pets):
    load(tmp_path, {"type": "image_folder", "train": pets})
    (pets / "cat/0.png").unlink()
    save(pets / "cat/0.png", "black")
    assert whole(load(tmp_path, {"type": "image_folder", "train": pets}).train)[0][0].sum() == 0


def test_a_url_may_name_a_folder(tmp_path, pets):
    fsspec.filesystem("memory").put(str(pets), f"/{tmp_path.name}", recursive=True)
    data = load(tmp_path, {"type": "image_folder", "train": f"memory://{tmp_path.name}"})
    assert (data.train.rows, data.info.classes) == (4, ("cat", "dog"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda pets: (pets / "cat/9.jpg").write_text("<html>"),
            r"cannot read the image cat/9\.jpg",
        ),
        (lambda pets: save(pets / "loose.png", "red"), r"loose\.png lies in no class"),
        (lambda pets: shutil.rmtree(pets / "dog"), "at least two classes"),
        (lambda pets: [shutil.rmtree(each) for each in pets.iterdir()], "holds no images"),
    ],
)
def test_bad_folders_are_refused(tmp_path, pets, spoil, message):
    spoil(pets)
    with pytest.raises(JobError, match=message):
        load(tmp_path, {"type": "image_folder", "train": pets})


def test_validation_may_lack_a_class_but_not_add_one(tmp_path, pets):
    config = {"type": "image_folder", "train": pets, "validation": tmp_path / "check"}
    save(tmp_path / "check/dog/0.png", "blue")
    assert whole(load(tmp_path, config).validation)[1].tolist() == [1]
    save(tmp_path / "check/cats/0.png", "red")
    with pytest.raises(JobError, match=r'"cats" is not a class.*did you mean "cat"'):
        load(tmp_path, config)
