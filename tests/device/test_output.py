from trainshed.device.output import MAX_LINE_BYTES, Output


def lines(chunks, secrets=()):
    output = Output(secrets)
    return [line for chunk in [*chunks, b""] for line in output.feed(chunk)]


def test_lines_and_characters_may_be_split_anywhere():
    data = "naïve\r\n\nlast".encode()
    assert lines(data[i : i + 1] for i in range(len(data))) == ["naïve", "", "last"]


def test_a_progress_bar_leaves_its_last_state():
    assert lines([b"\r 10%", b"\r 50%\r", b"100%\n"]) == ["100%"]


def test_secrets_are_masked_across_chunks_and_lines():
    secrets = ["hunter2", "first half\nsecond half"]
    assert lines([b"a hun", b"ter2 b\nfirst half\nsecond half\n"], secrets) == [
        "a *** b",
        "***",
        "***",
    ]


def test_a_long_line_is_cut_without_showing_part_of_a_secret():
    start = "x" * (MAX_LINE_BYTES - 3)
    chunks = [f"{start}hunter2".encode(), *[b"y" * 50_000] * 3, b"\nnext\n"]
    assert lines(chunks, ["hunter2"]) == [f"{start}*** [line cut]", "next"]


def test_a_progress_bar_shows_before_its_line_ends_and_ever_less_often():
    now = 0
    output, shown = Output([], clock=lambda: now), []
    for now in range(200):
        assert output.feed(f"\r{now} s".encode()) == []
        shown += output.redrawn()
    assert shown == [f"{second} s" for second in (1, 2, 4, 8, 16, 32, 62, 92, 122, 152, 182)]
    assert output.seconds_to_redraw() == 212 - 199
    assert output.feed(b"\n") == ["199 s"]
    assert output.seconds_to_redraw() is None


def test_a_bar_that_stands_still_is_logged_once():
    now = 0
    output = Output([], clock=lambda: now)
    output.feed(b"50%\r")
    now = 100
    assert output.redrawn() == ["50%"]
    assert output.seconds_to_redraw() is None
    assert output.feed(b"\nnext\n") == ["next"]


def test_a_bar_shows_no_half_of_a_secret():
    now = 0
    output = Output(["hunter2"], clock=lambda: now)
    output.feed(b"\rhunter2 and hunt")
    now = 100
    assert output.redrawn() == ["*** and "]
