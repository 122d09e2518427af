import threading

from msgspec import structs

from trainshed.device.backlog import Backlog
from trainshed_core.protocol import AttemptSpec

SPEC = AttemptSpec("job", 0, {}, 0, 1, "cpu", "work", "artifacts", "cache")


def test_a_rank_waits_while_too_many_checkpoints_are_unstored(tmp_path):
    backlog = Backlog(structs.replace(SPEC, max_backlog=2))
    backlog.add(tmp_path / "0")
    backlog.add(tmp_path / "1")
    third = threading.Thread(target=backlog.add, args=[tmp_path / "2"])
    third.start()
    third.join(0.1)
    assert third.is_alive()
    (tmp_path / "0").rmdir()
    third.join()
    assert len(backlog) == 2
