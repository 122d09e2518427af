import pytest

from tests.support.ranks import run_ranks
from tests.support.scripts import write


@pytest.fixture
def run(tmp_path):
    """Runs `source` as train.py, beside the other `files`."""

    def run(source, ranks=1, *, files=None, script=None, config=None, **options):
        code = write(tmp_path / "code", train=source, **files or {})
        script = script or {}
        script = script if "module" in script else {"path": "train.py"} | script
        job = {"code": str(code), "script": script} | (config or {})
        return run_ranks(job, tmp_path, ranks, **options)

    return run
