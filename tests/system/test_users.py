"""A team's first steps, through the real commands and the real service."""

import json
import os
import subprocess
import sys

from tests.support.service import Service
from tests.support.users import receive_webhooks


def test_a_member_logs_in_trains_and_is_told_by_a_webhook(tmp_path):
    def trainshed(home, *arguments, stdin=""):
        variables = {name: value for name, value in os.environ.items() if "TRAINSHED_" not in name}
        return subprocess.run(
            [sys.executable, "-m", "trainshed_client", *arguments],
            env=variables | {"TRAINSHED_HOME": str(tmp_path / home)},
            cwd=tmp_path / "work",
            input=stdin,
            text=True,
            stdout=subprocess.PIPE,
            check=True,
        ).stdout

    with (
        receive_webhooks() as receiver,
        Service(tmp_path / "service", token=None, cpus=1, webhook_hosts="127.0.0.1") as service,
    ):
        (tmp_path / "work").mkdir()
        (tmp_path / "work/train.py").write_text("print('trained')")
        (tmp_path / "work/job.yaml").write_text(
            "code: train.py\nscript: {path: train.py}\n"
            f"notify: {{url: '{receiver.url}/hook', on: [succeeded]}}"
        )
        token = trainshed("service", "user", "add", "ann")
        trainshed("laptop", "login", service.url, stdin=token)
        job = json.loads(trainshed("laptop", "run", "job.yaml", "--json"))
        usage = json.loads(trainshed("laptop", "usage", "--json"))["users"]
    # The service stopped at once, and posted before it did.
    [post] = receiver.posts
    assert (post.json["type"], post.json["job"]["owner"]) == ("job.succeeded", "ann")
    assert round(usage[0]["device_hours"] * 3600, 3) == job["run_seconds"] > 0
    assert token.strip() not in service.log.read_text()
