import io

from msgspec import msgpack

from trainshed_core.frames import frame, read_frame


def test_a_frame_that_is_cut_anywhere_means_that_the_other_side_has_gone():
    whole = frame("hello")
    assert msgpack.decode(read_frame(io.BytesIO(whole))) == "hello"
    assert {read_frame(io.BytesIO(whole[:end])) for end in range(len(whole))} == {None}
