import gzip
import struct

import numpy as np
import pytest
import torch

from tests.support.data import load, whole
from trainshed_core.errors import JobError

PIXELS = np.arange(4 * 3 * 2, dtype=np.uint8).reshape(4, 3, 2) * 10
IMAGES = struct.pack(">4I", 0x803, 4, 3, 2) + PIXELS.tobytes()
LABELS = struct.pack(">2I", 0x801, 4) + bytes([2, 0, 1, 2])


def save(path, content):
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return str(path)


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"),
        ("train-images-idx3-ubyte", "train-labels-idx1-ubyte.gz"),
        ("t10k-images.idx3-ubyte.gz", "t10k-labels.idx1-ubyte"),
    ],
)
def test_labels_are_found_beside_the_images(tmp_path, images, labels):
    save(tmp_path / labels, LABELS)
    data = load(tmp_path, {"type": "idx", "train": save(tmp_path / images, IMAGES)})
    inputs, target = whole(data.train)
    assert torch.equal(inputs, torch.tensor(PIXELS)[:, None] / 255)
    assert target.tolist() == [2, 0, 1, 2]
    assert (data.info.input_shape, data.info.outputs) == ((1, 3, 2), 3)


def test_images_alone_say_how_to_give_labels(tmp_path):
    with pytest.raises(JobError, match=r"data\.train: \{images: \.\.\., labels: \.\.\.\}"):
        load(tmp_path, {"type": "idx", "train": save(tmp_path / "a-images-idx3-ubyte", IMAGES)})


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (IMAGES[:-1], LABELS, "but fewer follow"),
        (IMAGES + b"\0", LABELS, "but more follow"),
        (gzip.compress(IMAGES)[:-12], LABELS, "damaged or cut short"),
        (b"a,b\n1,2\n", LABELS, "not in the idx format"),
        (LABELS, IMAGES, "give the images file"),
        (IMAGES, struct.pack(">2I", 0x801, 1) + b"\0", "4 rows of inputs"),
        (struct.pack(">4I", 0x803, *[2**31] * 3), LABELS, "more than the limit of 256 GiB"),
    ],
    ids=range(7),
)
def test_broken_files_are_refused(tmp_path, images, labels, message):
    files = {"images": save(tmp_path / "a", images), "labels": save(tmp_path / "b", labels)}
    with pytest.raises(JobError, match=message):
        load(tmp_path, {"type": "idx", "train": files})
