import pytest

from trainshed_core.errors import CannotStart
from trainshed_service import cli, serve
from trainshed_service.scheduler import node


def exit_code(*arguments):
    with pytest.raises(SystemExit) as ended:
        cli.main(list(arguments))
    return ended.value.code


def test_serves_flags_win_over_its_variables(monkeypatch, capsys):
    served = []
    monkeypatch.setattr(serve, "serve", served.append)
    monkeypatch.setenv("TRAINSHED_PORT", "1")
    monkeypatch.setenv("TRAINSHED_CPUS", "3")
    assert exit_code("serve", "--port", "0", "--storage-url", "store") == 0
    assert (served[0].port, served[0].cpus, served[0].storage_url) == (0, 3, "store")
    monkeypatch.setenv("TRAINSHED_CPUS", "many")
    assert exit_code("serve") == 2
    assert capsys.readouterr().err.startswith("error: TRAINSHED_CPUS: ")


def test_a_service_that_cannot_start_says_why_in_one_line(monkeypatch, capsys):
    def refuse(settings):
        raise CannotStart("The port is taken.")

    monkeypatch.setattr(serve, "serve", refuse)
    assert exit_code() == 1
    assert capsys.readouterr().err == "error: The port is taken.\n"


def test_node_needs_a_role_and_exits_as_the_node_does(monkeypatch):
    calls = []
    monkeypatch.delenv("TRAINSHED_RAY_ADDRESS", raising=False)
    monkeypatch.setattr(node, "run_node", lambda address, **options: calls.append(address) or 7)
    assert exit_code("node") == 2
    assert (exit_code("node", "--ray-address", "head:1"), calls) == (7, ["head:1"])
