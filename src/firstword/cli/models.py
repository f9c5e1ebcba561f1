"""`firstword list` and `firstword rm`: the models on this machine."""

import json
from pathlib import Path
from typing import Annotated

import typer

from firstword.cli.options import AsJson, CacheDir, complete_model
from firstword.cli.terminal import notice, print_table
from firstword.config import EngineOptions
from firstword.errors import FirstwordError

_KINDS = {"generate": "language model", "embed": "embedding model", "rerank": "reranker"}


def list_models(cache_dir: CacheDir = None, as_json: AsJson = False) -> None:
    """List the models on this machine, with their downloads and packed copies."""
    from firstword.checkpoint.store import Store
    from firstword.checkpoint.stored import Stored
    from firstword.hardware import format_bytes
    from firstword.service.discovery import Discovery

    packed = Store(_cache_folder(cache_dir)).entries()
    rows: list[tuple[str, str, int, int]] = []
    for name, facts in Discovery({"cache_dir": cache_dir}).facts().items():
        stored, kind = Stored(name), "cannot run"
        if facts:
            kind = "adapter" if facts.is_adapter else _KINDS[facts.tasks[0]]
        rows.append(
            (name, kind, stored.download_bytes, sum(x.nbytes for x in stored.packed(packed)))
        )
    if as_json:
        keys = "model", "kind", "download_bytes", "packed_bytes"
        print(json.dumps([dict(zip(keys, row, strict=True)) for row in rows]))
    elif rows:
        cells = [[*row[:2], *(format_bytes(n) if n else "-" for n in row[2:])] for row in rows]
        print_table([["Model", "Kind", "Download", "Packed"], *cells], left=2)
    else:
        notice("There is no model on this machine yet. `firstword pull MODEL` adds one.")


def remove_models(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...", help="As `firstword list` names it.", autocompletion=complete_model
        ),
    ],
    cache_dir: CacheDir = None,
) -> None:
    """Remove a model's download, its packed copies and its KV. Your own files always stay."""
    from firstword.checkpoint.store import Store
    from firstword.checkpoint.stored import Stored
    from firstword.disk_cache.store import KVStore, StoreError
    from firstword.hardware import format_bytes

    folder = _cache_folder(cache_dir)
    entries, kv_store = Store(folder).entries(), KVStore(folder)
    found = [(stored, stored.packed(entries)) for stored in map(Stored, dict.fromkeys(models))]
    for stored, packed in found:  # a mistake in one name removes nothing
        if not stored.downloads and not packed:
            raise FirstwordError(
                f"Nothing is stored for {stored.model}. `firstword list` shows what is."
            )
    for stored, packed in found:
        size = stored.download_bytes + sum(entry.nbytes for entry in packed)
        try:
            for name in kv_store.bytes_by_model().keys() & {
                stored.model,
                *(x.model for x in packed),
            }:
                kv_store.clear(name)
            for entry in packed:
                entry.path.unlink(missing_ok=True)
            stored.remove_downloads()
        except StoreError as cause:
            raise FirstwordError(f"Cannot remove {stored.model}: {cause}.") from None
        left = "" if stored.is_download else " Its own files stay."
        notice(f"Removed {format_bytes(size)} for {stored.model}.{left}")


def _cache_folder(cache_dir: Path | None) -> Path:
    return EngineOptions.resolve({"cache_dir": cache_dir}).cache_folder
