"""Resolves a MODEL argument: a GGUF file, or a folder or hub id with an optional :QUANT."""

import os
import re
from dataclasses import replace
from pathlib import Path

from firstword.checkpoint.adapter import Adapter, IsAdapterError
from firstword.checkpoint.checkpoint import Checkpoint
from firstword.checkpoint.gguf.adapter import GGUFAdapter
from firstword.checkpoint.gguf.choosing import choose_gguf
from firstword.checkpoint.gguf.model import GGUFModel
from firstword.checkpoint.hub import HubRepo
from firstword.checkpoint.peft import CONFIG, PeftAdapter
from firstword.checkpoint.pretrained import Pretrained
from firstword.checkpoint.safetensors import has_safetensors
from firstword.checkpoint.source import QUANT, Folder, Source
from firstword.config import EngineOptions
from firstword.errors import ModelError

# Names that differ only in these words are of copies of one model.
_COPY_WORDS = {"gguf", "ud", "unsloth", "bnb", "4bit", "meta", "hf"}


def locate(model: str, options: EngineOptions, refresh: bool = False) -> Checkpoint:
    """Opens the checkpoint that `model` names. Without :QUANT, safetensors win over GGUF.

    No weights are downloaded yet. With `refresh`, the hub is asked whether the branch has a newer
    commit.
    """
    path = Path(os.path.expanduser(model))
    if os.path.isfile(path):
        return GGUFModel(model, Folder(path.parent), path.name)
    source, place, quant = _find_source(model, options, refresh)
    names = source.filenames()
    if not quant and "config.json" in names and has_safetensors(source):
        return Pretrained(source)
    if not quant and CONFIG in names and not any(name.endswith(".gguf") for name in names):
        raise IsAdapterError(PeftAdapter(source))
    if filename := choose_gguf(source, quant, place):
        return GGUFModel(model, source, filename)
    if quant:
        remedy = f"Leave out :{quant}, or try --weights q4."
        raise source.lacking(f"{place} has no GGUF files of a model.", remedy)
    return Pretrained(source)  # it will name the file that is missing


def locate_adapter(adapter: str, options: EngineOptions, refresh: bool = False) -> Adapter:
    """Opens an adapter. `--revision` is the base model's, so the hub gives the main branch."""
    path = Path(os.path.expanduser(adapter))
    if os.path.isfile(path):
        if path.name in (CONFIG, "adapter_model.safetensors"):
            return PeftAdapter(Folder(path.parent))
        return GGUFAdapter(adapter, Folder(path.parent), path.name)
    source, place, quant = _find_source(adapter, replace(options, revision="main"), refresh)
    is_peft = not quant and CONFIG in source.filenames()
    if not is_peft and (filename := choose_gguf(source, quant, place)):
        return GGUFAdapter(adapter, source, filename)
    return PeftAdapter(source)


def split_quant(model: str) -> tuple[str, str]:
    """Splits PLACE:QUANT. A path that exists is taken whole, whatever is in its name."""
    if ":" in model and not os.path.exists(os.path.expanduser(model)):
        place, _, quant = model.rpartition(":")
        return place, quant
    return model, ""


def is_hub_id(place: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}(?<!\.gguf)", place, re.ASCII))


def is_local(model: str) -> bool:
    return os.path.exists(os.path.expanduser(split_quant(model)[0]))


def is_named(model: str, base: str) -> bool:
    """Whether a model's name says that it is `base`, whoever has quantized or copied it."""

    def words(name: str) -> list[str]:
        last = os.path.basename(os.path.abspath(os.path.expanduser(split_quant(name)[0])))
        found = re.findall(r"[^\W_]+", QUANT.sub("", last).casefold())
        return [word for word in found if word not in _COPY_WORDS]

    return words(model) == words(base)


def _find_source(model: str, options: EngineOptions, refresh: bool) -> tuple[Source, str, str]:
    place, quant = split_quant(model)
    if place and os.path.isdir(os.path.expanduser(place)):
        return Folder(Path(os.path.expanduser(place))), place, quant
    if is_hub_id(place):
        return HubRepo(place, options.revision, options.cache_folder, refresh), place, quant
    raise ModelError(f"There is no file or folder {model!r}, and it is not a hub id.")
