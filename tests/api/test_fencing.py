import subprocess
import sys

import pytest

from tests.support.api import NODE, problem, serve_api
from tests.support.users import add_user
from trainshed_core import landlock
from trainshed_core.schemas.cluster import Cluster

ANN = {"name": "ann"}


def test_nobody_becomes_a_member_where_the_kernel_cannot_fence(api, monkeypatch):
    monkeypatch.setattr(landlock, "version", lambda: 0)
    viewer = add_user(api, "viewer")
    added = api.http.post("/v1/users", json=ANN)
    promoted = api.http.patch(f"/v1/users/{viewer.name}", json={"role": "member"})
    for response in (added, promoted):
        assert "--allow-unfenced-members" in problem(response, 409)["detail"]


@pytest.mark.parametrize(("accepts", "status"), [(False, 409), (True, 201)])
def test_on_a_cluster_the_nodes_decide(tmp_path, accepts, status):
    with serve_api(tmp_path, ray_address="127.0.0.1:1", allow_unfenced_members=accepts) as api:
        nodes = [NODE, NODE.model_copy(update={"fence_problem": "the kernel is old"})]
        api.scheduler.cluster = Cluster(ready=True, may_grow=True, nodes=nodes)
        assert api.http.post("/v1/users", json=ANN).status_code == status


@pytest.mark.parametrize("role", ["member", "admin"])
def test_a_fork_is_fenced_as_its_source_even_once_that_is_deleted(each_api, role):
    source = each_api.start(add_user(each_api, role).submit())
    source.checkpoint(0)
    source.finish()
    start = {"job": source.id, "checkpoint": 0, "weights_only": True}
    forks = [each_api.submit(init_from=start)]
    each_api.http.delete(source.path).raise_for_status()
    forks.append(each_api.submit(init_from=start))
    claims = [each_api.store.attempts.begin(fork, 1, "", "cpu") for fork in forks]
    assert [claim.member is None for claim in claims] == [role == "admin"] * 2


def test_a_database_url_is_hidden_from_other_processes():
    code = (
        "import sys; from trainshed_service.fencing import hide_from_command_line as hide\n"
        "hide(sys.argv[1]); print(open('/proc/self/cmdline').read().split('\\0')[-3:-1])"
    )
    command = [sys.executable, "-c", code, "postgresql://a:b@c", "--cpus"]
    assert subprocess.check_output(command, text=True).strip() == str(["*" * 18, "--cpus"])


def test_a_new_user_with_a_removed_ones_name_gets_another_cache(api):
    fences = []
    for _ in range(2):
        user = add_user(api, "member", name="ann")
        fences.append(api.store.attempts.begin(user.submit(), 1, "", "cpu").member)
        api.http.delete("/v1/users/ann").raise_for_status()
    assert None not in fences
    assert fences[0] != fences[1]
