"""`firstword cache`: the packed weights on disk."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from firstword.cli.options import AsJson
from firstword.cli.terminal import notice, print_table
from firstword.config import EngineOptions
from firstword.errors import FirstwordError


class Action(StrEnum):
    list = "list"
    clear = "clear"


def cache(
    action: Annotated[
        Action, typer.Argument(metavar="ACTION", help="list or clear.")
    ] = Action.list,
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="Only this model's, named as listed.")
    ] = None,
    cache_dir: Annotated[Path | None, typer.Option(metavar="FOLDER")] = None,
    as_json: AsJson = False,
) -> None:
    """List or clear packed weights. Downloads stay in the hub's cache: see `hf cache`."""
    from firstword.checkpoint.store import Store
    from firstword.hardware import format_bytes

    store = Store(EngineOptions.resolve({"cache_dir": cache_dir}).cache_folder)
    entries = [entry for entry in store.entries() if model in (None, entry.model)]
    if action is Action.clear:
        for entry in entries:
            try:
                entry.path.unlink(missing_ok=True)
            except OSError as cause:
                raise FirstwordError(f"Cannot remove {entry.path}: {cause.strerror}.") from None
    if as_json:
        rows = [
            {"model": e.model, "kind": e.kind, "bytes": e.nbytes, "path": str(e.path)}
            for e in entries
        ]
        print(json.dumps(rows))
    elif entries and action is Action.list:
        print_table([[e.model, e.kind, format_bytes(e.nbytes)] for e in entries], left=2)
    total = format_bytes(sum(entry.nbytes for entry in entries))
    notice(f"{'Removed ' if action is Action.clear else ''}{total} in {store.folder}")
