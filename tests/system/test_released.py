"""The checkpoints of earlier releases still resume, fork and download."""

import shutil

import pytest
import torch
from safetensors.torch import load

from tests.support.released import RELEASED
from tests.support.service import Service


@pytest.mark.parametrize("release", RELEASED, ids=str)
def test_a_paused_job_and_its_fork_come_to_the_model_of_the_finished_one(release, tmp_path):
    with Service(shutil.copytree(release.home, tmp_path / "home")) as service:
        ids = {job["name"]: job["id"] for job in service.get("/v1/jobs")["jobs"]}

        def model(job_id):
            return service.http.get(f"/v1/jobs/{job_id}/model").content

        [file] = release.home.glob(f"storage/jobs/{ids['finished']}/checkpoints/*/model.*")
        assert model(ids["finished"]) == file.read_bytes()
        fork = service.submit({"init_from": {"job": ids["paused"]}})
        service.call("POST", f"/v1/jobs/{ids['paused']}/resume")
        for job_id in (fork, ids["paused"]):
            service.wait(job_id, "succeeded")
            torch.testing.assert_close(load(model(job_id)), load(file.read_bytes()))
