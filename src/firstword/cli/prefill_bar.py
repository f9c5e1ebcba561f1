"""Shows how far a long prompt has got, while `run` waits for its first token."""

import sys
from collections.abc import Iterator

from firstword.cli.terminal import notice
from firstword.request import Piece, PrefillProgress

_TITLE = "Reading the prompt"
_LEAST_WAIT_S = 0.5  # a shorter wait gets no bar, which would only flash
_NOTICE_EVERY_S = 5


def showing_prefill(pieces: Iterator[Piece]) -> Iterator[Piece]:
    """Passes on the answer's pieces. Progress goes to stderr: as a bar, or else as a few lines."""
    piece = next(pieces)
    while isinstance(piece, PrefillProgress) and piece.remaining_s < _LEAST_WAIT_S:
        piece = next(pieces)
    if isinstance(piece, PrefillProgress):
        piece = _draw_bar(piece, pieces) if sys.stderr.isatty() else _print_lines(piece, pieces)
    yield piece
    yield from pieces


def _draw_bar(piece: Piece, pieces: Iterator[Piece]) -> Piece:
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    columns = _TITLE, BarColumn(), "{task.description}"
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("")
        while isinstance(piece, PrefillProgress):
            bar.update(
                task, total=piece.total, completed=piece.processed, description=_words(piece)
            )
            piece = next(pieces)
    return piece


def _print_lines(piece: Piece, pieces: Iterator[Piece]) -> Piece:
    due_s: float = _NOTICE_EVERY_S
    while isinstance(piece, PrefillProgress):
        if piece.elapsed_s >= due_s:
            notice(f"{_TITLE}: {_words(piece)}")
            due_s = piece.elapsed_s + _NOTICE_EVERY_S
        piece = next(pieces)
    return piece


def _words(progress: PrefillProgress) -> str:
    tokens = f"{progress.processed:,} of {progress.total:,} tokens"
    return f"{tokens}, about {progress.remaining_s:.0f} s left"
