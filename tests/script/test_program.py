"""A script finds what it would under `python` or torchrun."""

import json

import pytest

from trainshed_client.packing import Parcel
from trainshed_core.protocol import Progress


def artifacts(result):
    folder = result.folder / "artifacts"
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_it_runs_as_main_with_its_arguments_neighbours_and_variables(run):
    source = """
        import json, os, random, sys
        import numpy, torch
        import statistics, helper
        exec(open("settings.py").read())
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"
        seen = {
            "name": __name__, "argv": sys.argv, "own": statistics.OWN + helper.OWN + OWN,
            "beside": os.path.dirname(__file__) == os.getcwd() == sys.path[0],
            "variables": [os.environ[name] for name in names],
            "draws": [random.random(), numpy.random.rand(), torch.rand(1).item()],
        }
        json.dump(seen, open(f"seen-{os.environ['RANK']}.json", "w"))
    """
    files = dict.fromkeys(["statistics", "helper", "settings"], "OWN = 1")
    result = run(source, 2, files=files, script={"args": {"lr": 3e-4}}).finished()
    first, second = (json.loads(artifacts(result)[f"seen-{rank}.json"]) for rank in range(2))
    assert all(a != b for a, b in zip(first.pop("draws"), second.pop("draws"), strict=True))
    assert second == {
        "name": "__main__",
        "argv": ["train.py", "--lr", "0.0003"],
        "own": 3,
        "beside": True,
        "variables": ["1", "2", "1", "2", "0"],
    }


def test_one_that_takes_rank_for_a_sign_of_gpus_is_told_how_to_do_without(run):
    source = "import os\nif 'RANK' in os.environ: raise RuntimeError('no NCCL here')"
    failure = run(source).failure
    assert failure.message.endswith("--set script.torchrun=false")
    assert (failure.retry, failure.at) == (False, None)
    run(source, script={"torchrun": False}).finished()


def test_a_lone_script_may_choose_a_port_of_its_own(run):
    source = """
        import os, torch.distributed as dist
        from datetime import timedelta

        def meet(where):
            options = dict(rank=0, world_size=1, timeout=timedelta(seconds=30))
            dist.init_process_group("gloo", where, **options)
            dist.destroy_process_group()

        meet("env://")
        meet("tcp://127.0.0.1:0")
        os.environ["MASTER_PORT"] = "0"
        meet("env://")
    """
    run(source).finished()


def test_rejected_arguments_give_the_parsers_words_and_no_traceback(run):
    source = "import argparse; argparse.ArgumentParser().parse_args()"
    failure = run(source, script={"args": ["-x"]}).failure
    assert failure.message.endswith("train.py: error: unrecognized arguments: -x")
    assert (failure.traceback, failure.retry) == ("", False)


def test_uploads_keep_their_executable_files_and_may_follow_an_option(run, tmp_path):
    (tool := tmp_path / "tools" / "tool.sh").parent.mkdir()
    tool.write_text("#!/bin/sh\necho ran > out")
    tool.chmod(0o700)
    (upload := tmp_path / "uploads" / ("0" * 64) / "tools.tar").parent.mkdir(parents=True)
    upload.write_bytes(b"".join(Parcel(tool.parent).chunks()))
    source = "import os, sys; os.system(sys.argv[1].removeprefix('--tools=') + '/tool.sh')"
    result = run(source, script={"args": [f"--tools={upload}"]}).finished()
    assert artifacts(result) == {"out": b"ran\n"}


def test_a_module_runs_with_relative_imports(run, tmp_path):
    package = tmp_path / "code" / "package"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("VALUE = 7")
    (package / "__main__.py").write_text("from . import VALUE; open('out', 'w').write(str(VALUE))")
    assert artifacts(run("", script={"module": "package"}).finished()) == {"out": b"7"}


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_loader_workers_find_a_dataset_of_the_script(run, context):
    source = f"""
        import torch, trainshed

        class Squares:
            def __len__(self):
                return 4

            def __getitem__(self, index):
                trainshed.log("from a worker", 1)
                return index**2

        if __name__ == "__main__":
            options = dict(num_workers=1, multiprocessing_context="{context}")
            for batch in torch.utils.data.DataLoader(Squares(), 2, **options):
                trainshed.log("sum", batch.sum())
    """
    events = run(source).finished().events_of(0)
    assert [(e.name, e.at.iteration, e.value) for e in events] == [("sum", 0, 1), ("sum", 1, 13)]


def test_what_it_makes_or_changes_is_kept_as_an_ordinary_exit_leaves_it(run, tmp_path):
    source = """
        import atexit, gzip, os, threading, time
        import helper
        os.makedirs("out/deep")
        left_open = open("out/deep/log.txt", "w")
        left_open.write("unflushed")
        zipped = gzip.open("log.gz", "wt")
        zipped.write("zipped")
        open("settings.py", "w").write("B = 2")
        open(".hidden", "w").close()
        atexit.register(lambda: open("at-exit", "w").close())
        threading.Thread(target=lambda: (time.sleep(0.1), open("late", "w").close())).start()
    """
    found = artifacts(run(source, files={"helper": "", "settings": "A = 1"}).finished())
    assert __import__("gzip").decompress(found.pop("log.gz")) == b"zipped"
    assert found == {
        "out/deep/log.txt": b"unflushed",
        "settings.py": b"B = 2",
        "at-exit": b"",
        "late": b"",
    }
    assert (tmp_path / "code" / "settings.py").read_text() == "A = 1"


def test_gloo_is_not_torn_down_under_the_gil_where_it_can_deadlock(run):
    source = """
        import pathlib, torch, trainshed
        from torch.distributed import destroy_process_group, init_process_group, is_initialized
        init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.ones(1)).backward()
        destroy_process_group()
        del model
        threads = pathlib.Path("/proc/self/task").glob("*/comm")
        assert not is_initialized() and any("gloo" in name.read_text() for name in threads)
    """
    run(source).finished()


def test_an_unpacked_data_set_does_not_crowd_out_the_model(run):
    source = """
        import os
        os.mkdir("data"), os.makedirs("runs/a")
        for index in range(10_001):
            os.mknod(f"data/{index}")
        os.mknod("runs/a/model.pt")
    """
    found = artifacts(run(source).finished())
    assert len(found) == 10_000
    assert "runs/a/model.pt" in found


@pytest.mark.parametrize("ending", ["sys.exit()", "sys.exit(0)", "os._exit(0)"])
def test_a_clean_exit_succeeds_and_loses_no_event(run, ending):
    source = f"import os, sys, trainshed\nfor i in range(3): trainshed.log('x', i)\n{ending}"
    result = run(source).finished()
    assert result.values("x") == [0, 1, 2]
    assert not any(progress.suspendable for progress in result.of(Progress))


@pytest.mark.parametrize(
    ("source", "message", "frame", "retry"),
    [
        ("def f(): 1 / 0\nf()", "ZeroDivisionError: division by zero", "line 1, in f", True),
        ("raise SystemExit(3)", "exited with code 3", "line 1, in <module>", True),
        ("raise SystemExit('no data')", "code 1; its last line was: no data", "line 1", True),
        ("import absent", "Add that module to `code`", "line 1", False),
        ("def f(:", "SyntaxError", "line 1", False),
        ("import trainshed; trainshed.log('x', [1])", 'trainshed.log("x")', "line 1", False),
        ("import trainshed; trainshed.log('x', 1, iteration=.5)", "whole number", "line 1", False),
        ("import os; os._exit(4)", "exited with code 4", None, True),
        ("import os; os.kill(os.getpid(), 9)", "SIGKILL", None, True),
    ],
)
def test_a_failure_says_what_and_where(run, source, message, frame, retry):
    failure = run(source).failure
    assert message in failure.message
    assert failure.retry == retry
    if frame:
        assert f'train.py", {frame}' in failure.traceback


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ({"path": "trian.py"}, 'script.path: `code` has no trian.py; did you mean "train.py"?'),
        ({"module": "absent.train"}, 'script.module: there is no module "absent.train"'),
    ],
)
def test_a_missing_script_is_named(run, script, message):
    failure = run("", script=script).failure
    assert failure.message.startswith(message)
    assert not failure.retry


def test_outside_a_job_the_calls_do_nothing():
    import trainshed

    trainshed.log("loss", 1.0, iteration=0)
    trainshed.log_image("picture", None)
    assert (trainshed.restored(), trainshed.checkpoint_due()) == (None, False)
    with trainshed.checkpoint(0) as folder:
        (folder / "state").write_text("")
    assert not folder.exists()
