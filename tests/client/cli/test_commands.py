import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.api import CONFIG, SCRIPT, until
from tests.support.events import Logged
from trainshed_client import Client, Unreachable
from trainshed_client.cli import terminal
from trainshed_client.cli.live import JobDisplay
from trainshed_core.at import At, Operation
from trainshed_service.store.job_list import JobFilter

NASTY = "[bold]x[/red] :smile: \x9b2J\u202e"
SHOWN = r"[bold]x[/red] :smile: \x9b2J\u202e"


@pytest.fixture(autouse=True)
def config_file(home):
    Path("job.json").write_text(json.dumps(CONFIG))


@pytest.fixture
def trained(api):
    job = api.start(api.submit(optimizer={"type": "sgd", "momentum": 0.5}))
    job.log_losses([2.0, 1.0])
    job.checkpoint(1, b"weights")
    job.finish()
    return job


@pytest.fixture
def played(api, trainshed, request):
    """Runs a command, while `play(attempt)` does the part of the job that it submits."""

    def run(play, *arguments):
        name = request.node.name

        def when_submitted():
            queued = until(lambda: api.store.jobs.page(JobFilter(["queued"], search=name)).jobs)
            play(api.start(queued[0].id))

        with ThreadPoolExecutor() as pool:
            playing = pool.submit(when_submitted)
            result = trainshed(*arguments, "--set", f"name={name}")
            playing.result()
        return result

    return run


def test_run_shows_the_output_and_saves_the_results(played):
    def play(job):
        job.print("from the job")
        job.log_losses([2.0, 0.25])
        job.checkpoint(1, b"weights")
        job.artifact("job.json", b"its own")
        job.finish()

    code, out, _ = played(play, "run", "job.json", "--output", "out")
    assert code == 0
    assert all(part in out for part in ("from the job\n", "succeeded: finished", "loss 0.25"))
    assert Path("out/model.safetensors").read_bytes() == b"weights"
    assert len(Path("out/history.csv").read_text().splitlines()) == 3
    assert Path("out/artifacts/job.json").read_text() == "its own"
    assert json.loads(Path("out/job.json").read_text())["state"] == "succeeded"


def test_an_output_folder_holds_one_jobs_results(api, played, trainshed, trained):
    def play(job):
        job.checkpoint(1, b"first")
        job.artifact("old.txt", b"old")
        job.finish()

    played(play, "run", "job.json", "-o", "out")
    Path("out/artifacts/mine.txt").write_text("the user's")
    saved = json.loads(Path("out/job.json").read_text())
    del saved["result"], saved["run_seconds"]  # As an earlier release wrote it.
    Path("out/job.json").write_text(before := json.dumps(saved))
    code, _, err = played(lambda job: job.fail(), "run", "job.json", "-o", "out")
    assert (code, "keeps the results" in err, Path("out/job.json").read_text()) == (1, True, before)
    trainshed("download", trained.id, "-o", "out")
    assert Path("out/model.safetensors").read_bytes() == b"weights"
    assert [file.name for file in Path("out/artifacts").iterdir()] == ["mine.txt"]


def test_a_scripts_checkpoint_and_values_are_saved_and_make_way_for_the_next_job(
    api, trainshed, trained
):
    script = api.start(api.submit(**SCRIPT))
    script.log([Logged(0, name="reward")])
    script.checkpoint(1)
    trainshed("download", script.id, "-o", "out")
    assert "reward" in Path("out/events.csv").read_text()
    assert Path("out/checkpoint/state.safetensors").exists()
    Path("out/checkpoint/mine.txt").write_text("the user's")
    trainshed("download", trained.id, "-o", "out")
    assert [file.name for file in Path("out/checkpoint").iterdir()] == ["mine.txt"]
    assert not Path("out/events.csv").exists()


def test_a_download_leaves_the_users_own_events_file(trainshed, trained):
    trainshed("download", trained.id, "-o", "out")
    Path("out/events.csv").write_text("the user's")
    trainshed("download", trained.id, "-o", "out")
    assert Path("out/events.csv").read_text() == "the user's"


def test_a_job_with_no_model_leaves_the_model_of_another_alone(api, trainshed, trained):
    trainshed("download", trained.id, "-o", "out")
    job = api.start()
    job.finish()
    assert f"out/{job.id}" in "".join(trainshed("download", job.id, "-o", "out")[1:])
    assert Path("out/model.safetensors").read_bytes() == b"weights"
    assert json.loads(Path("out/job.json").read_text())["id"] == trained.id
    assert json.loads(Path(f"out/{job.id}/job.json").read_text())["id"] == job.id


def test_the_model_is_downloaded_by_its_name(trainshed, trained):
    assert trainshed("download", trained.id, "model.safetensors").code == 0
    assert Path("model.safetensors").read_bytes() == b"weights"


def test_run_of_a_job_that_fails_says_where_and_keeps_stdout_for_json(played):
    def play(job):
        job.print("chatter")
        at = At(1, 30, operation=Operation.TRAINING)
        job.fail("it broke", rank=1, at=at, traceback='File "net.py", line 7')

    code, out, err = played(play, "run", "job.json", "--json")
    assert (code, json.loads(out)["state"]) == (1, "failed")
    assert "rank 1, training, epoch 1, iteration 30:\nit broke" in err
    assert 'File "net.py", line 7' in err


def test_ctrl_c_cancels_a_run_but_not_a_watch(api, client, trainshed, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(JobDisplay, "watch", interrupt)
    assert trainshed("run", "job.json").code == 130
    assert client.jobs().jobs[0].state == "cancelled"
    job = api.submit()
    assert trainshed("watch", job).code == 130
    assert client.job(job).state == "queued"


def test_watch_outlasts_an_outage(trainshed, trained, monkeypatch):
    outages, get_logs = [Unreachable("gone")] * 2, Client.logs

    def logs(*arguments, **options):
        if outages:
            raise outages.pop()
        return get_logs(*arguments, **options)

    monkeypatch.setattr(Client, "logs", logs)
    code, out, _ = trainshed("watch", trained.id)
    assert (code, out.count("waiting for the service"), outages) == (0, 1, [])


def test_a_bad_config_starts_no_service(trainshed, home):
    Path("bad.yaml").write_text("model: {type: mpl}\ndata: {type: npz, train: /a}\nepochs: 1")
    code, _, err = trainshed("run", "bad.yaml", "--set", "batch_size=0")
    assert code == 2
    assert err.splitlines()[1].startswith("  model.type (line 1): ")
    assert err.splitlines()[2].startswith("  batch_size: ")
    assert list(home.iterdir()) == []


def test_an_option_that_was_meant_for_the_script_is_told_its_place(api, trainshed):
    Path("train.py").touch()
    code, _, err = trainshed("run", "train.py", "--devices=1", "--lr", 0.1)
    assert (code, "train.py -- --lr" in err) == (2, True)
    assert trainshed("submit", "train.py", "--dry-run", "--", "--lr", 0.1).code == 0


def test_predict_sends_the_file_and_saves_the_predictions(client, trained, played):
    Path("new.npz").write_bytes(b"rows")

    def play(job):
        job.artifact("predictions.csv", b"prediction\n")
        job.finish()

    assert played(play, "predict", trained.id, "new.npz", "-o", "p.csv").code == 0
    assert Path("p.csv").read_text() == "prediction\n"
    config = client.jobs().jobs[0].config
    assert (config["operation"], config["data"]["predict"][:7]) == ("inference", "upload:")


def test_predictions_never_replace_their_input(trainshed):
    code, _, err = trainshed("predict", "j1", "predictions.csv")
    assert (code, "would replace" in err) == (2, True)


def test_predictions_never_replace_a_file_that_was_not_named(trainshed, trained, played):
    Path("train.npy").write_text("data")
    code, _, err = trainshed("predict", trained.id, "/new.npz", "-o", "train.txt")
    assert (code, "cannot write a .txt" in err) == (2, True)

    def play(job):
        job.artifact("predictions.npy", b"array")
        job.finish()

    played(play, "predict", trained.id, "/new.npz", "-o", "train.csv")
    assert (Path("train.npy").read_text(), Path("train.csv.npy").read_text()) == ("data", "array")


def test_a_fork_may_change_the_type_of_a_section(api, client, trainshed):
    job = api.start(api.submit(optimizer={"type": "adam", "learning_rate": 0.5}))
    job.checkpoint(1)
    fork = client.job(trainshed("fork", job.id, "--set", "optimizer.type=sgd").out.strip())
    assert fork.config["optimizer"]["type"] == "sgd"
    assert fork.config["optimizer"]["learning_rate"] in (0.5, {"type": "fixed", "value": 0.5})


def test_a_fork_changes_one_value_of_a_section_and_keeps_the_rest(client, trainshed, trained):
    sets = ["--set", "optimizer.learning_rate=0.5", "--set", "iterations=9"]
    config = client.job(trainshed("fork", trained.id, *sets).out.strip()).config
    optimizer = config["optimizer"]
    assert (optimizer["type"], optimizer["momentum"]) == ("sgd", 0.5)
    assert optimizer["learning_rate"] in (0.5, {"type": "fixed", "value": 0.5})
    assert (config["epochs"], config["iterations"]) == (None, 9)
    assert config["init_from"] == {"job": trained.id, "checkpoint": 1, "weights_only": False}


def test_a_fork_keeps_what_is_at_its_default(api, client, trainshed):
    model, listeners = {"type": "cnn"}, [{"type": "memory"}, {"type": "timing"}]
    job = api.start(api.submit(model=model, listeners=listeners))
    job.checkpoint(1)
    sets = ["--set", "model.channels.0=16", "--set", "listeners.1.type=divergence_check"]
    config = client.job(trainshed("fork", job.id, *sets).out.strip()).config
    assert config["model"]["channels"] == [16, 64]
    assert [each["type"] for each in config["listeners"]] == ["memory", "divergence_check"]


def test_a_fork_is_checked_only_with_all_its_changes(api, client, trainshed):
    job = api.start(api.submit(epochs=None, iterations=2))
    job.checkpoint(1)
    assert "init_from.weights_only" in trainshed("fork", job.id).err
    fork = trainshed("fork", job.id, "--set", "init_from.weights_only=true").out.strip()
    assert client.job(fork).config["init_from"]["weights_only"]


def test_a_job_is_steered_by_its_name_or_the_start_of_its_id(api, client, trainshed):
    job = trainshed("submit", "job.json", "--set", "name=steered", "--set", "labels={a: 1, b: 2}")
    job = job.out.strip()
    changes = ["--label", "c=x=y", "--remove-label", "a", "--learning-rate-scale", "0.5"]
    changed = json.loads(trainshed("update", "steered", *changes, "--json").out)
    assert (changed["labels"], changed["learning_rate_scale"]) == ({"b": "2", "c": "x=y"}, 0.5)
    assert 'did you mean "steered"' in trainshed("pause", "steerd").err
    assert "paused" in trainshed("pause", job[:9]).out
    assert "queued" in trainshed("resume", job).out
    twin = api.submit(name="steered")
    assert json.loads(trainshed("show", "steered", "--json").out)["id"] == twin
    code, _, err = trainshed("cancel", "steered", job)
    assert (code, twin in err) == (2, True)
    assert (client.job(job).state, client.job(twin).state) == ("cancelled", "queued")
    assert trainshed("delete", job).code == 0
    assert trainshed("show", job).code == 1


def test_jobs_are_filtered_and_limited(api, trainshed):
    ids = [api.submit(labels={"listed": str(number)}) for number in range(3)]
    _, out, err = trainshed("jobs", "--label", "listed", "-n", 2)
    assert [line.split()[0] for line in out.splitlines()] == ["ID", ids[2], ids[1]]
    assert "--limit" in err
    found = json.loads(trainshed("jobs", "--label", "listed=0", "--json").out)
    assert [job["id"] for job in found["jobs"]] == ids[:1]


def test_jobs_and_show_give_each_models_scores_and_mark_the_best(api, trainshed):
    stops_early = {
        "data": CONFIG["data"] | {"validation_fraction": 0.2},
        "listeners": [{"type": "early_stopping"}],
    }
    for name, accuracy in (("winner", 0.875), ("loser", 0.625)):
        job = api.start(api.submit(name=name, labels={"scored": ""}, **stops_early))
        job.checkpoint(4, best=True, metrics={"accuracy": accuracy})
        job.log([Logged(9, 0.125, name="accuracy", operation=Operation.TRAINING_VALIDATION)])
        job.checkpoint(9, metrics={"accuracy": 0.125})
        job.finish()
    listed = trainshed("jobs", "--label", "scored", "--sort", "-result.accuracy").out
    header, first, second = listed.splitlines()
    assert "accuracy" in header
    assert first.split()[1:5] == ["winner", "succeeded", "0.875", "*"]
    assert ("0.625" in second, "*" in second) == (True, False)
    shown = trainshed("show", "winner").out
    assert "accuracy 0.875  (the model of iteration 4)" in shown
    assert "4 (best, model)" in shown


def test_show_marks_the_latest_checkpoint_as_the_model_of_a_job_with_no_rule(api, trainshed):
    job = api.start()
    job.checkpoint(4, best=True, metrics={"loss": 1.0})
    job.checkpoint(9)
    shown = trainshed("show", job.id).out
    assert ("4 (best) " in shown, "9 (model) " in shown) == (True, True)


def test_a_long_list_has_the_same_lines_as_a_short_one(api, trainshed, monkeypatch):
    for name in ("名前", NASTY):
        api.submit(name=name, labels={"long": "yes"})

    def lines():  # Less the age, which moves.
        out = trainshed("jobs", "--label", "long").out
        return [line.rsplit(None, 1)[0] for line in out.splitlines()]

    styled = lines()
    monkeypatch.setattr(terminal, "_STYLED_ROWS", 0)
    assert lines() == styled


def test_logs_are_read_past_one_page(api, trainshed):
    job = api.start()
    job.print(*map(str, range(10_005)))
    job.finish()
    assert trainshed("logs", "-f", job.id).out.split() == list(map(str, range(10_005)))
    assert trainshed("logs", job.id, "--tail", 2).out == "10003\n10004\n"


def test_history_is_plotted_saved_and_printed(trainshed, trained):
    assert "2 ┤" in trainshed("history", trained.id).out
    assert json.loads(trainshed("history", trained.id, "--json").out)["mean"] == [2.0, 1.0]
    trainshed("history", trained.id, "-o", "h.csv")
    assert Path("h.csv").read_text().count("\n") == 3
    assert 'did you mean "loss"' in trainshed("history", trained.id, "--name", "los").err


def test_the_first_and_last_values_are_exact_however_long_the_curve(api, trainshed):
    job = api.start()
    job.log_losses([7.0, *[5.0] * 2000, 9.0, 1.0, 3.0])
    figures = trainshed("history", job.id).out.splitlines()[-1]
    assert figures.split() == ["training", "7", "3", "1", "9"]


def test_dashboard_prints_a_link_that_logs_in(api, trainshed):
    assert trainshed("dashboard").out == f"{api.url}/#token={api.token}\n"


@pytest.mark.parametrize("as_terminal", [False, True])
def test_users_text_stays_text(api, trainshed, monkeypatch, as_terminal):
    job = api.start(api.submit(name=NASTY, labels={"k": NASTY}))
    job.log([Logged(0, name=NASTY), Logged(0)])
    job.print(f"\x1b]0;title\x07{NASTY}")
    job.fail(NASTY, traceback=NASTY)
    if as_terminal:
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setenv("COLUMNS", "200")
        monkeypatch.setenv("TTY_COMPATIBLE", "1")
    commands = [["jobs"], ["history", job.id, "--name", NASTY]]
    for command in commands + [[name, job.id] for name in ("show", "logs", "watch")]:
        _, out, err = trainshed(*command)
        assert SHOWN in out, command
        assert not any(control in out + err for control in ("\x9b", "\u202e", "\x07", "\x1b]"))
    assert trainshed("show", job.id, "--json").out.isascii()


def test_without_a_service_the_error_is_one_line(trainshed):
    code, out, err = trainshed("jobs")
    assert (code, out, err.count("\n")) == (3, "", 1)
    assert "trainshed serve" in err


@pytest.mark.parametrize("command", ["serve", "node"])
def test_the_service_reads_the_options_of_its_own_commands(command):
    arguments = [sys.executable, "-m", "trainshed_client", command, "--cpus", "1", "--help"]
    shown = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    assert shown.startswith(f"Usage: trainshed {command} ")
    assert "--ray-address" in shown


def test_the_schema_is_the_services(client, trainshed):
    assert json.loads(trainshed("schema").out).items() <= client.schema().items()


def test_init_overwrites_nothing(trainshed):
    Path("model.py").write_text("mine")
    assert trainshed("init").code == 1
    assert Path("model.py").read_text() == "mine"
    assert not Path("config.yaml").exists()


@pytest.mark.parametrize(
    ("command", "also_barred"),
    [
        ("--help", {"httpx", "pydantic", "rich"}),
        ("jobs", {"trainshed_core.config", "numpy"}),
        ("submit job.json", {"numpy"}),
    ],
)
def test_commands_import_only_what_they_need(api, command, also_barred):
    script = (
        "import atexit, runpy, sys\n"
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
        "runpy.run_module('trainshed_client', run_name='__main__')"
    )
    arguments = [sys.executable, "-c", script, *command.split()]
    modules = subprocess.run(arguments, capture_output=True, check=True).stderr
    modules = set(modules.decode().split())
    assert "typer" in modules
    assert not modules & {"torch", "ray", "fastapi", "sqlalchemy", *also_barred}
