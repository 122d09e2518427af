import io
import tarfile
import zipfile

import pytest

from tests.support.api import mistakes


def archive(kind, name):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as packed:
            packed.writestr(name, "")
    else:
        with tarfile.open(fileobj=file, mode="w") as packed:
            packed.addfile(tarfile.TarInfo(name))
    return file.getvalue()


@pytest.mark.parametrize(
    ("filename", "content"),
    [
        ("train.py", b"print()"),
        ("code.tar", archive("tar", "./train.py")),
        ("code.zip", archive("zip", "project/train.py")),
    ],
    ids=["file", "tar", "zip"],
)
def test_a_script_that_the_upload_lacks_is_refused_at_submission(api, filename, content):
    ref = api.http.post("/v1/uploads", params={"filename": filename}, content=content).json()["ref"]

    def post(path):
        return api.http.post("/v1/jobs?dry_run=true", json={"code": ref, "script": {"path": path}})

    assert post("./train.py").json()["pausable"] is False
    assert mistakes(post("trian.py"))["script.path"].startswith("`code` has no trian.py; ")


def test_a_script_cannot_start_from_a_models_checkpoint(api):
    source = api.start()
    source.checkpoint(0)
    config = {"script": {"module": "train"}, "init_from": {"job": source.id}}
    assert "is no script" in mistakes(api.http.post("/v1/jobs", json=config))["init_from.job"]
    assert api.http.get(f"/v1/jobs/{source.id}/checkpoints/latest/files").status_code == 404
