import hashlib
import os
from pathlib import Path

import pytest

from tests.support.api import CONFIG
from trainshed.config import JobConfig
from trainshed_client import Invalid
from trainshed_client.draft import Draft, parse_overrides
from trainshed_client.packing import Parcel


def write(path, content):
    """Gives the file's upload ref."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return f"upload:{hashlib.sha256(content).hexdigest()}"


def test_files_are_found_beside_the_config_and_uploaded(client):
    code, train = write("project/net.py", b"code"), write("project/data/a.npz", b"train")
    words = write("words.txt", b"words")
    write("project/plain.txt", b"not meant")
    Path("project/job.yaml").write_text("""
        labels: {note: ./net.py}
        code: net.py
        model:
          type: python
          factory: net:Net
          args: {vocab: [../words.txt], word: plain.txt, new: ./later.txt, folder: ./data}
        data: {type: npz, train: data/a.npz, validation: /on/the/workers, predict: "s3://b/k"}
        epochs: 1
    """)
    config = client.submit("project/job.yaml").config
    assert (config["code"], config["labels"]) == (code, {"note": "./net.py"})
    files = [config["data"][split] for split in ("train", "validation", "predict")]
    assert files == [train, "/on/the/workers", "s3://b/k"]
    assert config["model"]["args"] == {
        "vocab": [words],
        "word": "plain.txt",
        "new": "./later.txt",
        "folder": f"upload:{Parcel(Path('project/data')).sha256()}",
    }


def test_a_path_object_is_a_file_and_the_callers_dict_is_left_alone(client):
    ref = write("words.txt", b"words")
    model = {"type": "python", "factory": "a:b", "args": {"vocab": Path("words.txt")}}
    job = client.submit(CONFIG | {"model": model}, {"model.args.size": 3})
    assert job.config["model"]["args"] == {"vocab": ref, "size": 3}
    assert model["args"] == {"vocab": Path("words.txt")}


def test_idx_images_take_their_labels_along(client):
    images = write("t10k-images-idx3-ubyte.gz", b"images")
    config = CONFIG | {"data": {"type": "idx", "train": "t10k-images-idx3-ubyte.gz"}}
    with pytest.raises(Invalid, match=r"data\.train: no labels lie beside"):
        client.submit(config)
    labels = write("t10k-labels-idx1-ubyte", b"labels")
    assert client.submit(config).config["data"]["train"] == {"images": images, "labels": labels}


def test_a_missing_file_is_named_with_its_line_and_its_near_spelling():
    write("train.csv", b"")
    Path("job.yaml").write_text("epochs: 1\ndata:\n  train: trian.csv")
    with pytest.raises(Invalid, match=r'data\.train \(line 3\).*trian.csv; did you mean "train'):
        Draft.of("job.yaml")


def test_what_cannot_be_sent_is_refused():
    os.mkfifo("pipe")
    write("hidden/.env", b"")
    with pytest.raises(Invalid) as error:
        Draft.of({"code": "hidden", "data": {"train": "pipe"}})
    assert "is empty" in error.value.fields["code"]
    assert "neither a file nor a folder" in error.value.fields["data.train"]
    with Path("hidden/data.bin").open("wb") as sparse:
        sparse.truncate(2**30 + 1)
    with pytest.raises(Invalid, match=r"its largest is data\.bin"):
        Draft.of({"code": "hidden"})


def test_a_config_may_be_given_as_a_model(client):
    assert client.submit(JobConfig(**CONFIG, name="typed"), dry_run=True).name == "typed"


def test_nothing_is_uploaded_for_a_bad_config_or_a_dry_run(client, wire):
    write("net.py", b"code")
    with pytest.raises(Invalid, match='did you mean "epochs"'):
        client.submit(CONFIG | {"code": "net.py", "epoch": 3})
    assert client.submit(CONFIG | {"code": "net.py"}, dry_run=True).id == ""
    assert wire.paths("POST") == ["/v1/jobs"]


def test_a_large_file_is_sent_once_and_whole_even_after_a_lost_answer(client, wire):
    ref = write("big.npz", os.urandom(3 * 2**20))
    wire.to_lose, sent = ["POST"], []
    assert client.upload("big.npz", lambda *progress: sent.append(progress)).ref == ref
    assert sent[-1] == ("big.npz", 3 * 2**20, 3 * 2**20)
    wire.requests.clear()
    assert client.submit(CONFIG, {"data.train": "big.npz"}).config["data"]["train"] == ref
    assert wire.paths("POST") == ["/v1/jobs"]


def test_overrides_are_yaml_at_a_dotted_key():
    pairs = [
        "optimizer.learning_rate.values.layers.0.*=1e-4",
        "listeners.0.patience=5",
        "listeners.1={type: memory}",
        "evaluators.0.type=f1",
        "labels.app.version=1.10",
        "name=a=b",
        "epochs=",
    ]
    draft = Draft.of({"epochs": 1, "listeners": [{"type": "x"}]}, parse_overrides(pairs))
    assert draft.values == {
        "optimizer": {"learning_rate": {"values": {"layers.0.*": 0.0001}}},
        "listeners": [{"type": "x", "patience": 5}, {"type": "memory"}],
        "evaluators": [{"type": "f1"}],
        "labels": {"app.version": "1.10"},
        "name": "a=b",
        "epochs": None,
    }


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("epochs", "write KEY=VALUE"),
        ("a..b=1", "write KEY=VALUE"),
        ("model={a: 1", "not valid YAML"),
        ("epochs.x=1", "epochs is 1, which has no keys"),
        ("listeners.2=1", "index up to 0"),
    ],
)
def test_a_bad_override_is_explained(pair, message):
    with pytest.raises(Invalid, match=message):
        Draft.of({"epochs": 1, "listeners": []}, parse_overrides([pair]))


def test_an_overrides_path_is_first_looked_for_in_the_current_folder():
    for path in ("a.npz", "project/a.npz", "project/b.npz"):
        write(path, b"")
    write("project/job.yaml", b"data: {train: a.npz}")
    overrides = {"data.validation": "a.npz", "data.predict": "b.npz"}
    data = Draft.of("project/job.yaml", overrides).values["data"]
    paths = [str(parcel.path.relative_to(Path.cwd())) for parcel in data.values()]
    assert paths == ["project/a.npz", "a.npz", "project/b.npz"]
