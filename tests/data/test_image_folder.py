import shutil
import struct
import sys
import zlib
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from tests.support.data import global_batches, load, whole, write_predictions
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
    module = SimpleNamespace(noisy=noisy, halved=halved, same=lambda: lambda image: image)
    monkeypatch.setitem(sys.modules, "transforms", module)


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
    write_predictions(data, [torch.eye(2)], tmp_path)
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


def save_deep_png(path, pixels):
    """Pillow cannot write 16-bit colour."""

    def chunk(kind, body):
        check = struct.pack(">I", zlib.crc32(kind + body))
        return struct.pack(">I", len(body)) + kind + body + check

    header = struct.pack(">IIBBBBB", pixels.shape[1], len(pixels), 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    parts = chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + parts)


@pytest.fixture
def scans(tmp_path):
    """A folder of gray images of several depths, and their values."""
    ramp = np.arange(6).reshape(2, 3)
    images = {
        "a/float.tif": (ramp / 4 - 0.1).astype(np.float32),
        "a/int.tif": (ramp * 30_000 - 5).astype(np.int32),
        "b/12-bit.png": (ramp * 41).astype(np.uint16),
        "b/byte.png": (ramp * 51).astype(np.uint8),
    }
    for name, pixels in images.items():
        (tmp_path / "scans" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "scans" / name)
    values = np.stack(list(images.values())) / np.reshape([1, 65535, 65535, 255], (4, 1, 1))
    return {"type": "image_folder", "train": tmp_path / "scans"}, torch.tensor(values).float()


@pytest.mark.usefixtures("transforms")
@pytest.mark.parametrize("way", ["cached", "not cached", "rgb", "transformed"])
def test_deep_images_keep_their_values(tmp_path, scans, monkeypatch, way):
    config, values = scans
    if way == "not cached":
        monkeypatch.setattr(image_folder, "MAX_DECODED_BYTES", 30)
    config |= {"rgb": {"mode": "rgb"}, "transformed": {"transform": "transforms:same"}}.get(way, {})
    expected = values[:, None].expand(-1, 3 if way == "rgb" else 1, -1, -1)
    torch.testing.assert_close(whole(load(tmp_path, config).train)[0], expected)


def test_deep_colour_keeps_its_low_bits(tmp_path, pets):
    pixels = np.arange(72).reshape(4, 6, 3) * 901
    save_deep_png(pets / "cat/00.png", pixels)
    inputs, _ = whole(load(tmp_path, {"type": "image_folder", "train": pets}).train)
    assert (inputs[1] * 65535).round().permute(1, 2, 0).tolist() == pixels.tolist()


def test_a_model_of_the_first_release_still_gets_eight_bits(tmp_path, scans):
    fitted = load(tmp_path, scans[0]).fitted | {"images": {"mode": "L", "size": [2, 3]}}
    assert whole(load(tmp_path, scans[0], fitted).train)[0][2].sum() == 0


def test_pixels_that_are_no_numbers_are_refused(tmp_path, pets):
    save(pets / "cat/2.tif", float("nan"), "F")
    with pytest.raises(JobError, match=r"cat/2\.tif \(it has NaN"):
        load(tmp_path, {"type": "image_folder", "train": pets})


@pytest.mark.parametrize(
    ("folders", "are_splits"),
    [
        ("train/a test/a", True),
        ("Training/a Testing/a", True),
        ("TRAIN VAL", True),
        ("seg_train/a seg_test/a seg_pred", True),
        ("train2017/a val2017/a", True),
        ("valid/a test_set/a", True),
        ("train truck", False),
        ("train_station test_tube", False),
        ("trained/a contest/a valve/a", False),
    ],
)
def test_splits_are_not_taken_for_classes(tmp_path, folders, are_splits):
    for folder in folders.split():
        save(tmp_path / "root" / folder / "0.png", "red")
    config = {"type": "image_folder", "train": tmp_path / "root"}
    if are_splits:
        with pytest.raises(JobError, match="are splits, not classes"):
            load(tmp_path, config)
    else:
        assert len(load(tmp_path, config).info.classes) == len(folders.split())
