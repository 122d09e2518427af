import os
import subprocess
import sys
import tempfile
import threading

import torch

from tests.support.training_code import job, note_loaded_modules, python
from trainshed.training import kernels
from trainshed.training.preload import rehearse
from trainshed_core.protocol import Finished


def test_a_job_imports_nothing_after_the_fork(run):
    check = "new = sys.modules.keys() - LOADED; assert not new, new"
    listener = python("Does", hook="on_train_end", iteration=7, statement=check)
    config = job({"type": "mlp"}, evaluators=[{"type": "f1"}], listeners=[listener])
    run(config, "shared", prepare=note_loaded_modules).finished()


def test_job_code_gets_the_loss_monitor_without_torch():
    code = "import sys, trainshed; trainshed.LossMonitor(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_rehearsal_finishes_and_leaves_nothing_behind(tmp_path, monkeypatch, capsys):
    def process():
        return set(threading.enumerate()), dict(os.environ), len(kernels._overrides)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before, threads = process(), torch.get_num_threads()
    outcome = rehearse()
    torch.set_num_threads(threads)
    assert outcome == Finished("completed 12 iterations")
    after = process()
    assert after[0] <= before[0]
    assert after[1:] == before[1:]
    assert (list(tmp_path.iterdir()), capsys.readouterr().out) == ([], "")
