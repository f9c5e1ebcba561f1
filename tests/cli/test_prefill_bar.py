import sys

import pytest

from firstword.cli.prefill_bar import showing_prefill
from firstword.request import Piece, PrefillProgress


def pieces(seconds_a_step):
    for step in (1, 2, 3):
        piece = PrefillProgress("", 0)
        piece.total, piece.cached, piece.processed = 1100, 100, 100 + 250 * step
        piece.elapsed_s = step * seconds_a_step
        yield piece
    yield from (Piece("Hello", 0), Piece(".", 0))


@pytest.mark.parametrize("on_a_terminal", [False, True])
@pytest.mark.parametrize("seconds_a_step", [0.01, 6])
def test_a_long_wait_shows_the_time_left(seconds_a_step, on_a_terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_a_terminal)
    monkeypatch.setenv("TERM", "xterm")
    assert list(showing_prefill(pieces(seconds_a_step))) == ["Hello", "."]
    printed = capsys.readouterr()
    assert printed.out == ""
    if seconds_a_step == 6:
        assert "850 of 1,100 tokens, about 6 s left" in printed.err
    else:
        assert printed.err == ""
