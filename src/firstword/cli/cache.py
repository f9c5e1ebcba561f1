"""`firstword cache`: the packed weights, the KV and the GPU's kernels on disk."""

import json
import shutil
from enum import StrEnum
from typing import Annotated

import typer

from firstword.cli.options import AsJson, CacheDir
from firstword.cli.terminal import notice, print_table
from firstword.config import EngineOptions
from firstword.errors import FirstwordError

_ANY_MODEL = "(any)"


class Action(StrEnum):
    list = "list"
    clear = "clear"


def cache(
    action: Annotated[
        Action, typer.Argument(metavar="ACTION", help="list or clear.")
    ] = Action.list,
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help="Only this model's.")] = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """List or clear packed weights, the disk cache and GPU kernels."""
    from firstword.checkpoint.store import Entry, Store
    from firstword.checkpoint.stored import Stored
    from firstword.disk_cache.store import KVStore, StoreError
    from firstword.hardware import format_bytes

    folder = EngineOptions.resolve({"cache_dir": cache_dir}).cache_folder
    kv_store = KVStore(folder)
    packed = Store(folder).entries()
    if model is not None:
        own = Stored(model).packed(packed)
        packed = [entry for entry in packed if entry in own or entry.model == model]
    names = {model, *(entry.model for entry in packed)}
    kernels = []
    if model in (None, _ANY_MODEL) and (files := list((folder / "kernels").glob("*"))):
        size = sum(file.stat().st_size for file in files)
        kernels = [Entry(folder / "kernels", _ANY_MODEL, "GPU kernels", size)]
    try:
        kv = [
            Entry(kv_store.folder, name, "KV of prompts", size)
            for name, size in kv_store.bytes_by_model().items()
            if model is None or name in names
        ]
        if action is Action.clear:
            for entry in packed:
                entry.path.unlink(missing_ok=True)
            for entry in kv:
                kv_store.clear(entry.model)
            for entry in kernels:
                shutil.rmtree(entry.path)
    except StoreError as cause:
        raise FirstwordError(f"Cannot {action} the cache in {folder}: {cause}.") from None
    entries = sorted(packed + kv + kernels, key=lambda entry: entry.model)
    if as_json:
        rows = [
            {"model": e.model, "kind": e.kind, "bytes": e.nbytes, "path": str(e.path)}
            for e in entries
        ]
        print(json.dumps(rows))
    elif entries and action is Action.list:
        print_table([[e.model, e.kind, format_bytes(e.nbytes)] for e in entries], left=2)
    total = format_bytes(sum(entry.nbytes for entry in entries))
    notice(f"{'Removed ' if action is Action.clear else ''}{total} in {folder}")
