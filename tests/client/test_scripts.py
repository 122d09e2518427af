import json
from pathlib import Path

import pytest

from trainshed_client import Invalid
from trainshed_client.draft import Draft
from trainshed_client.packing import Parcel
from trainshed_client.scripts import script_config
from trainshed_core.config.uploads import replace_uploads


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("src/train.py", "src/out/old.pt", "src/small.yaml", "data/rows.csv"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)


def sent(script, *arguments, code=None):
    values = Draft.of(script_config(Path(script), code, arguments, [r"x=x=(\d)"])).values
    words = [(w.name,) if isinstance(w, Parcel) else w for w in values["script"]["args"]]
    assert values["script"]["metrics"] == {"x": r"x=(\d)"}
    return values["code"].name, values["script"]["path"], words


def test_paths_into_the_code_stay_paths_and_others_are_uploaded():
    arguments = "src/small.yaml", "./src/out", "./data", "./new", "org/model", "1e-3"
    assert sent("src/train.py", *arguments) == (
        "src.tar",
        "train.py",
        ["small.yaml", "out", ("data.tar",), "./new", "org/model", "1e-3"],
    )


def test_a_path_may_follow_an_equals_sign():
    arguments = ["--data=./data", "rows=./data/rows.csv", "--config=src/small.yaml", "--out=./new"]
    ref = f"upload:{'0' * 64}"
    draft = Draft.of(script_config(Path("src/train.py"), None, arguments, []))
    config = json.loads(draft.json(lambda _: ref))
    rest = ["--config=small.yaml", "--out=./new"]
    assert config["script"]["args"] == [f"--data={ref}", f"rows={ref}", *rest]
    placed = replace_uploads(config, lambda field, _: f"/{field}")
    assert placed["script"]["args"] == ["--data=/script.args.0", "rows=/script.args.1", *rest]


def test_in_a_wider_folder_the_arguments_stay_as_they_were_typed():
    assert sent("src/train.py", "./data", code=Path())[1:] == ("src/train.py", ["./data"])


def test_a_missing_script_is_named_before_any_upload():
    with pytest.raises(Invalid, match=r'no script src/trian\.py; did you mean "train\.py"'):
        sent("src/trian.py")
    with pytest.raises(Invalid, match=r"`code` has no trian\.py"):
        Draft.of({"code": "src", "script": {"path": "trian.py"}})
    with pytest.raises(Invalid, match="give a folder that holds"):
        sent("src/train.py", code=Path("data"))
