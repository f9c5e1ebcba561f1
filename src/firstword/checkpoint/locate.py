"""Resolves a MODEL argument: a GGUF file, or a folder or hub id with an optional :QUANT."""

import os
import re
from pathlib import Path

from firstword.checkpoint.checkpoint import Checkpoint
from firstword.checkpoint.gguf.choosing import choose_gguf
from firstword.checkpoint.gguf.model import GGUFModel
from firstword.checkpoint.hub import HubRepo
from firstword.checkpoint.pretrained import Pretrained
from firstword.checkpoint.safetensors import has_safetensors
from firstword.checkpoint.source import Folder, Source
from firstword.config import EngineOptions
from firstword.errors import ModelError


def locate(model: str, options: EngineOptions, refresh: bool = False) -> Checkpoint:
    """Opens the checkpoint that `model` names. Without :QUANT, safetensors win over GGUF.

    No weights are downloaded yet. With `refresh`, the hub is asked whether the branch has a newer
    commit.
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
        source = HubRepo(place, options.revision, options.cache_folder, refresh)
    else:
        raise ModelError(f"There is no file or folder {model!r}, and it is not a hub id.")

    if not quant and "config.json" in source.filenames() and has_safetensors(source):
        return Pretrained(source)
    if filename := choose_gguf(source, quant, place):
        return GGUFModel(model, source, filename)
    if quant:
        remedy = f"Leave out :{quant}, or try --weights q4."
        raise source.lacking(f"{place} has no GGUF files of a model.", remedy)
    return Pretrained(source)  # it will name the file that is missing
