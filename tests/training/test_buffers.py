import torch
from safetensors.torch import load_file

from trainshed.training.checkpoints.buffers import Buffers
from trainshed.training.checkpoints.staging import Stager
from trainshed_core.protocol import AttemptSpec


def test_memory_is_reused_only_once_its_file_is_gone(tmp_path):
    stager = Stager(AttemptSpec("job", 0, {}, 0, 1, "cpu", *[str(tmp_path)] * 3))

    def stage(value):
        return stager.stage({"x": torch.full((2**20,), value)}).plain

    def saved(file):
        file.save(tmp_path, "file")
        return set(load_file(tmp_path / "file")["x"].unique().tolist())

    first, second = stage(1.0), stage(2.0)
    memory = first._memory
    assert (saved(first), saved(second)) == ({1}, {2})
    del first
    third = stage(3.0)
    assert third._memory is memory
    assert (saved(second), saved(third)) == ({2}, {3})


def test_buffers_that_are_cut_from_a_reserve_keep_their_bytes_apart():
    buffers, size = Buffers(), (12 << 20) + 1
    buffers.reserve(3 * size)
    *cut, beyond = taken = [buffers.take(size) for _ in range(4)]
    assert all(memory.obj is cut[0].obj for memory in cut)
    assert beyond.obj is not cut[0].obj
    for value, memory in enumerate(taken, 1):
        torch.frombuffer(memory, dtype=torch.uint8).fill_(value)
    buffers.give_back(taken[1])
    for index in (0, 2, 3):
        assert bytes(taken[index]) == bytes([index + 1]) * size
