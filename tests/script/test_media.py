import io

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.ranks import run_ranks
from tests.support.scripts import write
from tests.support.training_code import job, python
from trainshed.media import to_png
from trainshed_core.events import Media

RED = np.zeros((5, 7, 3), np.uint8) + np.uint8([255, 0, 0])


def pixels(image):
    return np.asarray(Image.open(io.BytesIO(to_png(image))))


@pytest.mark.parametrize(
    "image",
    [
        RED,
        RED / 255,
        RED.astype(np.int64),
        RED.transpose(2, 0, 1),
        Image.fromarray(RED),
        Image.fromarray(RED).convert("P"),
        torch.tensor(RED).permute(2, 0, 1)[None].div(255).bfloat16().requires_grad_(),
        torch.tensor(RED).permute(2, 0, 1) / 127.5 - 1,
    ],
)
def test_the_same_picture_in_any_form_is_the_same_file(image):
    np.testing.assert_array_equal(pixels(image), RED)


def test_a_batch_becomes_a_grid():
    grid = pixels(torch.tensor([0.2, 0.4, 0.6]).view(3, 1, 1, 1).expand(3, 1, 8, 8))
    assert grid.shape == (18, 18)
    assert grid[::10, ::10].tolist() == [[51, 102], [153, 0]]


def test_values_that_are_not_finite_are_black():
    assert pixels(np.array([[np.nan, np.inf, 1.0]])).tolist() == [[0, 0, 255]]


def test_a_large_image_is_scaled_down():
    assert pixels(np.zeros((8, 4096))).shape == (4, 2048)


@pytest.mark.parametrize("image", ["a.png", np.zeros(3), np.zeros((0, 3)), np.zeros((2, 5, 5, 5))])
def test_what_is_no_image_is_refused(image):
    with pytest.raises(ValueError, match="is no image"):
        to_png(image)


def test_a_listener_logs_them_with_its_at_and_checkpoints_count_them(tmp_path):
    listener = """
        import torch, trainshed

        class Samples(trainshed.Listener):
            def on_batch_end(self, run, at):
                run.log_image("picture", torch.ones(3, 2, 2), caption="white")
                run.log_text("words", "a" * 200_000)
    """
    config = job(python("Noisy"), python("classes", rows=40), iterations=2) | {
        "code": str(write(tmp_path / "code", samples=listener)),
        "listeners": [{"type": "python", "factory": "samples:Samples"}],
        "checkpoints": {"every_iterations": 1},
    }
    result = run_ranks(config, tmp_path).finished()
    items = result.of(Media)
    assert [(item.number, item.kind, item.at.iteration) for item in items] == [
        (0, "image", 0),
        (1, "text", 0),
        (2, "image", 1),
        (3, "text", 1),
    ]
    assert (items[0].caption, items[1].data) == ("white", b"a" * 100_000 + b" [cut]")
    assert [saved.parts[0].media for saved in result.checkpoints] == [2, 4]
