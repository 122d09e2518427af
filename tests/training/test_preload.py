import os
import subprocess
import sys
import tempfile
import threading
from functools import partial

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


def rehearse_in(folder):
    def process():
        return threading.enumerate(), dict(os.environ), len(kernels._overrides)

    tempfile.tempdir = str(folder)
    before = process()
    assert rehearse() == Finished("completed 12 iterations")
    # The thread that hashes the inputs is waited for only a few seconds.
    for thread in threading.enumerate():
        if thread not in before[0]:
            thread.join(60)
    assert process() == before
    assert list(folder.iterdir()) == []


def test_the_rehearsal_finishes_and_leaves_nothing_behind(run, tmp_path):
    (folder := tmp_path / "temporary").mkdir()
    run(job(), prepare=partial(rehearse_in, folder)).finished()
