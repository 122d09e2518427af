"""A resume goes on only with the inputs that its checkpoint was made from."""

import os
import shutil

import numpy as np
import pytest

from tests.support.ranks import run_ranks
from tests.support.runs import noisy_rows
from trainshed.training.checkpoints.inputs import InputRecord
from trainshed_core.config import JobConfig
from trainshed_core.errors import JobError
from trainshed_core.protocol import AttemptSpec


def job(data, **changes):
    values = {"model": {"type": "mlp"}, "data": data, "iterations": 4, **changes}
    return JobConfig.model_validate(values).model_dump(mode="json")


@pytest.fixture
def record(tmp_path):
    """Records a job's inputs. What it gives checks them as a resume would."""

    def begin(config, resume_from=None):
        spec = AttemptSpec("j1", 0, config, 0, 1, "cpu", "", "", str(tmp_path), None, resume_from)
        inputs = InputRecord(spec, lambda report: None)
        inputs.check()
        inputs.begin()
        return inputs

    def record(data, **changes):
        (tmp_path / "checkpoint").mkdir()
        begin(job(data, **changes)).save(tmp_path / "checkpoint")
        return lambda: begin(job(data, **changes), str(tmp_path / "checkpoint"))

    return record


def test_overwritten_data_fails_a_resume_and_not_a_fork(tmp_path):
    file = tmp_path / "rows.npz"
    np.savez(file, **noisy_rows(64, 0))
    config = job({"type": "npz", "train": str(file)}, checkpoints={"every_iterations": 2})
    halfway = run_ranks(config, tmp_path, 2).finished().checkpoints[0]
    np.savez(file, **noisy_rows(64, 1))

    failure = run_ranks(config, tmp_path, 2, resume_from=halfway).failure
    assert failure.message.startswith(f"data.train: {file} has changed")
    assert ("trainshed fork job" in failure.message, failure.retry) == (True, False)
    run_ranks(config | {"init_from": {"job": "job"}}, tmp_path, init_from=halfway).finished()


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_a_file_is_known_by_its_content_and_not_by_its_times(record, tmp_path, prefix):
    file = tmp_path / "rows.csv"
    file.write_text("1,2")
    times = (file.stat().st_atime_ns, file.stat().st_mtime_ns)
    resume = record({"type": "npz", "train": f"{prefix}{file}"})
    shutil.copyfile(file, tmp_path / "copy").replace(file)
    resume()
    file.write_text("1,3")
    os.utime(file, ns=(times[0], times[1] - 1))
    with pytest.raises(JobError, match="has changed"):
        resume()


def test_a_folder_changes_with_its_files_and_not_with_litter(record, tmp_path):
    folder = tmp_path / "images"
    (folder / "cat").mkdir(parents=True)
    (folder / "cat/1.png").write_text("a cat")
    resume = record({"type": "image_folder", "train": str(folder)})
    (folder / ".DS_Store").touch()
    resume()
    (folder / "cat").rename(folder / "dog")
    with pytest.raises(JobError, match=r"data\.train"):
        resume()


@pytest.mark.parametrize("changed", ["code/job.py", "rows.txt"])
def test_modules_and_a_data_factorys_files_count(record, tmp_path, changed):
    (tmp_path / "code").mkdir()
    for name in ("code/job.py", "rows.txt"):
        (tmp_path / name).touch()
    data = {"type": "python", "factory": "job:data", "args": {"file": str(tmp_path / "rows.txt")}}
    resume = record(data, code=str(tmp_path / "code"))
    (tmp_path / "code/notes.md").touch()
    resume()
    (tmp_path / changed).write_text("# more")
    with pytest.raises(JobError, match="0 bytes then, 6 now"):
        resume()


def test_the_labels_beside_idx_images_count(record, tmp_path):
    images, labels = tmp_path / "train-images-idx3-ubyte", tmp_path / "train-labels-idx1-ubyte"
    images.touch()
    labels.touch()
    resume = record({"type": "idx", "train": str(images)})
    labels.write_text("other")
    with pytest.raises(JobError, match="train-labels"):
        resume()
