"""Resolves a MODEL argument: a GGUF file, or a folder or hub id with an optional :QUANT."""

import os
import re
from pathlib import Path

from firstword.checkpoint.checkpoint import Checkpoint
from firstword.checkpoint.gguf.model import SPLIT, GGUFModel
from firstword.checkpoint.hub import HubRepo
from firstword.checkpoint.pretrained import Pretrained
from firstword.checkpoint.source import Folder, Source
from firstword.config import EngineOptions
from firstword.errors import ModelError


def locate(
    model: str, options: EngineOptions, refresh: bool = False, headers_only: bool = False
) -> Checkpoint:
    """Opens the checkpoint that `model` names. Without :QUANT, safetensors win over GGUF.

    With `refresh`, the hub is asked whether the branch has a newer commit. With `headers_only`,
    only the headers of GGUF files are downloaded, so their weights must not be read.
    """
    path = Path(os.path.expanduser(model))
    if os.path.isfile(path):
        return GGUFModel(model, Folder(path.parent), path.name)
    place, quant = model, ""
    if ":" in model and not os.path.isdir(path):
        place, _, quant = model.rpartition(":")
    source: Source
    if place and os.path.isdir(os.path.expanduser(place)):
        source = Folder(Path(os.path.expanduser(place)))
    elif re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}(?<!\.gguf)", place, re.ASCII):
        source = HubRepo(place, options.revision, options.cache_folder, refresh, headers_only)
    else:
        raise ModelError(f"There is no file or folder {model!r}, and it is not a hub id.")

    names = source.filenames()
    # The parts of a split file share one entry. Vision projectors and importance matrices are GGUF
    # files too, but they are not models.
    ggufs = {
        SPLIT.sub("", name).removesuffix(".gguf"): name
        for name in sorted(names)
        if name.endswith(".gguf") and not re.search(r"mmproj|imatrix\.gguf", name)
    }
    has_original = "config.json" in names and any(name.endswith(".safetensors") for name in names)
    if not quant and (has_original or not ggufs):
        return Pretrained(source)
    return GGUFModel(model, source, _choose_gguf(ggufs, quant, place))


def _choose_gguf(ggufs: dict[str, str], quant: str, place: str) -> str:
    """Picks the file whose name ends in `quant`, or the only file if `quant` is empty."""
    ending = rf"(^|[-._/]){re.escape(quant.removesuffix('.gguf'))}$" if quant else ""
    matching = sorted((stem for stem in ggufs if re.search(ending, stem, re.IGNORECASE)), key=len)
    # Q4_K_M means model-Q4_K_M rather than model-UD-Q4_K_M.
    if len(matching) == 1 or (quant and matching and len(matching[0]) < len(matching[1])):
        return ggufs[matching[0]]
    if not ggufs:
        raise ModelError(f"{place} has no GGUF files. Leave out :{quant}, or try --weights q4.")
    shared = re.sub(r"[^-./]*$", "", os.path.commonprefix(list(ggufs)))  # noqa: RUF071
    offered = ", ".join(stem.removeprefix(shared) for stem in ggufs)
    problem = f"has no single file for {quant!r}" if quant else "has several GGUF files"
    raise ModelError(f"{place} {problem}. Give {place}:QUANT with one of {offered}.")
