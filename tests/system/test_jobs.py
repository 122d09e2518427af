"""Jobs from submission to deletion, on the real service."""

import zipfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load

from tests.support.runs import BATCHES, listener, noisy_rows, stateful_config, upload_arrays
from tests.support.service import Service, alive, wait_until
from trainshed_core.at import At, Operation

FASHION = Path("/usr/share/datasets/fashion-mnist")
NET = """
import torch

def build():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
"""


def upload_text(service, name, text):
    return service.call("POST", f"/v1/uploads?filename={name}", content=text)["ref"]


def log_lines(service, job_id):
    return [line["text"] for line in service.get(f"/v1/jobs/{job_id}/logs")["lines"]]


def hanging(service, count, **changes):
    fault = listener("Fault", action="hang", rank=0, attempts=9)
    return stateful_config(service, fault, devices={"count": count}, **changes)


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_fashion_mnist_trains_on_two_devices(request, service, tmp_path, database):
    if not FASHION.exists():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    running = nullcontext(service)
    if database == "postgresql":
        url = request.getfixturevalue("postgres").create_database()
        running = Service(tmp_path, database_url=url)
    config = f"""
        devices: {{kind: cpu, count: 2}}
        model: {{type: mlp, hidden: [512, 512]}}
        data:
          type: idx
          train: {FASHION}/train-images-idx3-ubyte.gz
          validation: {FASHION}/t10k-images-idx3-ubyte.gz
        epochs: 3
        batch_size: 128
        optimizer: {{type: adam, learning_rate: 1e-3}}
        evaluators: [{{type: accuracy}}]
    """
    with running as service:
        headers = {"Content-Type": "application/yaml"}
        job_id = service.call("POST", "/v1/jobs", content=config, headers=headers)["id"]
        service.wait(job_id, "succeeded", seconds=240)
        epochs = service.get(f"/v1/jobs/{job_id}/epochs")["epochs"]
        events = service.events(job_id, name="loss", operation="training")

    assert [epoch["epoch"] for epoch in epochs] == [0, 1, 2]
    assert epochs[-1]["training_validation"]["accuracy"] >= 0.85
    places = Counter((event["at"]["rank"], event["at"]["iteration"]) for event in events)
    assert places == Counter((rank, iteration) for rank in (0, 1) for iteration in range(3 * 469))
    assert sum(event["weight"] for event in events) == 3 * 60_000


@pytest.mark.parametrize("count", [1, 2])
def test_the_curve_is_that_of_plain_pytorch(service, count):
    rows = noisy_rows(4 * 16 + 1, seed=0)
    job = service.run(
        {
            "code": upload_text(service, "net.py", NET),
            "devices": {"count": count},
            "model": {"type": "python", "factory": "net:build"},
            "data": {"type": "npz", "train": upload_arrays(service, **rows), "shuffle": False},
            "epochs": 4,
            "batch_size": 16,
            "optimizer": {"type": "adam", "learning_rate": 0.01},
        }
    )

    namespace = {}
    exec(NET, namespace)
    torch.manual_seed(0)
    model = namespace["build"]()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    x, y = torch.from_numpy(rows["x"]), torch.from_numpy(rows["y"])
    losses = []
    for inputs, target in [*zip(x.split(16), y.split(16), strict=True)] * 4:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    history = service.get(f"/v1/jobs/{job['id']}/history")
    np.testing.assert_allclose(history["mean"], losses, atol=1e-5, rtol=0)
    downloaded = load(service.http.get(f"/v1/jobs/{job['id']}/model").content)
    torch.testing.assert_close(downloaded, dict(model.state_dict()), atol=1e-5, rtol=0)


def test_a_downloaded_model_predicts_as_an_inference_job_does(service):
    trained = service.run(
        {
            "code": upload_text(service, "net.py", NET),
            "model": {"type": "python", "factory": "net:build"},
            "data": {"type": "npz", "train": upload_arrays(service, **noisy_rows(99, seed=0))},
            "epochs": 3,
        }
    )["id"]
    x = noisy_rows(41, seed=2)["x"]
    predicted = service.run(
        {
            "operation": "inference",
            "init_from": {"job": trained},
            "devices": {"count": 2},
            "data": {"predict": upload_arrays(service, x=x)},
        }
    )["id"]

    namespace = {}
    exec(NET, namespace)
    model = namespace["build"]()
    model.load_state_dict(load(service.http.get(f"/v1/jobs/{trained}/model").content))
    expected = model(torch.from_numpy(x)).softmax(dim=1).detach().numpy()
    lines = service.http.get(f"/v1/jobs/{predicted}/artifacts/predictions.csv").text.splitlines()
    probabilities = np.loadtxt(lines[1:], delimiter=",", quotechar='"')[:, -3:]
    np.testing.assert_allclose(probabilities, expected, atol=1e-5)


def test_a_job_that_raises_says_where_and_keeps_what_it_logged(service):
    fault = listener("Fault", action="throw", iteration=BATCHES + 2, attempts=9)
    job = service.wait(service.submit(stateful_config(service, fault)), "failed")

    error = job["error"]
    assert error["message"] == "ValueError: thrown on purpose"
    assert "fault_code.py" in error["traceback"]
    assert error["rank"] == 1
    at = At(**error["at"]).copy(thread=0)
    assert at == At(epoch=1, iteration=BATCHES + 2, rank=1, operation=Operation.TRAINING)
    assert job["restarts"] == 1, "a fault that repeats is not retried again"
    for rank in (0, 1):
        events = service.events(job["id"], name="loss", operation="training", rank=rank)
        assert [event["at"]["iteration"] for event in events] == list(range(BATCHES + 3))
    assert "about to throw" in log_lines(service, job["id"])
    wait_until(lambda: not service.devices(job["id"]))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"listeners": [listener("Falt")]}, 'did you mean "Fault"'),
        ({"optimizer": {"type": "sgd", "learning_rate": 1e30}}, "diverged"),
        ({"environment": {"secrets": ["NO_SUCH_THING"]}}, "NO_SUCH_THING is not set"),
        ({"environment": {"secrets": ["RAY_AUTH_TOKEN_PATH"]}}, "belongs to the service"),
    ],
)
def test_a_fault_that_would_only_repeat_is_not_retried(service, changes, words):
    job = service.wait(service.submit(stateful_config(service, **changes)), "failed")
    assert words in job["error"]["message"]
    assert job["attempt"] == 0


def test_a_job_that_can_never_fit_is_refused(service):
    response = service.http.post("/v1/jobs", json=stateful_config(service, devices={"count": 3}))
    assert response.status_code == 422
    assert "needs 3 cpu devices and the cluster has 2" in response.text


def test_jobs_share_the_devices_and_a_large_one_is_not_starved(service):
    first, second = (service.submit(hanging(service, 1)) for _ in range(2))
    large = service.submit(hanging(service, 2))
    small = service.submit(stateful_config(service, devices={"count": 1}, epochs=1))
    service.wait(first, "running")
    service.wait(second, "running")

    service.call("POST", f"/v1/jobs/{first}/cancel")
    wait_until(lambda: not service.devices(first))
    waiting = "waiting for 2 cpu devices; number 1 in the queue"
    wait_until(lambda: service.job(large)["reason"] == waiting)
    service.call("POST", f"/v1/jobs/{second}/cancel")
    service.wait(large, "running")
    assert service.job(small)["state"] == "queued"
    service.call("POST", f"/v1/jobs/{large}/cancel")
    service.wait(small, "succeeded")


def test_cancel_ends_the_ranks_and_all_that_they_started(service):
    job_id = service.submit(stateful_config(service, listener("Fault", action="spawn")))
    service.wait(job_id, "running")
    pids = wait_until(
        lambda: [device["pid"] for device in service.devices(job_id) if device["pid"]][1:]
    )
    rank = psutil.Process(pids[0])
    processes = [rank, *wait_until(rank.children)]

    assert service.call("POST", f"/v1/jobs/{job_id}/cancel")["state"] == "cancelled"
    wait_until(lambda: not any(map(alive, processes)), 20)


def test_delete_frees_the_files(service):
    job_id = service.run(stateful_config(service, listener("Diary"), epochs=2))["id"]
    folder = service.home / "storage/jobs" / job_id
    assert list(folder.rglob("model.safetensors"))
    service.call("DELETE", f"/v1/jobs/{job_id}")
    assert not folder.exists()
    assert not list((service.home / "node/attempts").glob(f"{job_id}*"))
    assert service.http.get(f"/v1/jobs/{job_id}/events").status_code == 404


def test_a_job_sees_only_the_secrets_that_it_names_and_logs_mask_them(service):
    names = ["SOME_API_KEY", "TRAINSHED_TOKEN", "RAY_AUTH_TOKEN_PATH", "COLOUR", "HOME"]

    def seen(**environment):
        diary = listener("Diary", show=names)
        config = stateful_config(service, diary, epochs=1, environment=environment)
        lines = log_lines(service, service.run(config)["id"])
        return dict(line.split("=", 1) for line in lines if line.partition("=")[0] in names)

    unset = dict.fromkeys(names, "None") | {"HOME": str(Path.home())}
    assert seen() == unset
    given = seen(secrets=["SOME_API_KEY"], vars={"COLOUR": "teal"})
    assert given == unset | {"SOME_API_KEY": "***", "COLOUR": "teal"}
    for process in service.processes()[1:]:
        assert service.token not in process.environ().values()


def test_jobs_with_modules_of_one_name_do_not_see_each_other(service, tmp_path):
    def config(width):
        with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
            archive.writestr("service/__init__.py", f"WIDTH = {width}")
            archive.writestr(
                "workers.py",
                "import service, torch\n"
                "def build():\n"
                "    print('width', service.WIDTH)\n"
                "    return torch.nn.Linear(8, 3)\n",
            )
        return {
            "code": service.upload(tmp_path / "code.zip"),
            "model": {"type": "python", "factory": "workers:build"},
            "data": {"type": "npz", "train": upload_arrays(service, **noisy_rows(20, seed=0))},
            "epochs": 1,
        }

    jobs = {width: service.submit(config(width)) for width in (1, 2, 3)}
    for width, job_id in jobs.items():
        service.wait(job_id, "succeeded")
        assert f"width {width}" in log_lines(service, job_id)
