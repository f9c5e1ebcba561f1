"""Chooses a model among the GGUF files of a folder or repository, by their names."""

import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from firstword.checkpoint.source import QUANT, Folder, Source

log = logging.getLogger("firstword")

SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
# Vision projectors and drafters are published beside a model, and cannot run alone.
_COMPANION = re.compile(r"mmproj|^(mtp|dflash|dspark|eagle3)-", re.IGNORECASE)
# Elsewhere in a name, these words may also mark a whole model that includes such a part.
_DOUBTFUL_WORDS = {"mtp", "dflash", "dspark", "eagle3", "draft", "lora"}
# These words say how a file was quantized, and not which model it holds.
_METHOD_WORDS = {"ud", "i1", "imat", "imatrix"}
_PROJECTOR_WORDS = {"mmproj", "model"}
_PROJECTOR_TYPES = ("q8_0", "f16", "bf16", "f32")  # the fastest first
_BITS_IN_ORDER = (4, 5, 6, 8, 3, 16, 2, 32, 1)
_KINDS_IN_ORDER = (r"q\d_k_m", r"q\d_k", r"q\d_k_\w+", r"q\d_0", r"\w+")


@dataclass(frozen=True)
class _Candidate:
    filename: str
    stem: str  # the filename without its part number and .gguf

    @property
    def quant(self) -> str:
        """The last quantization in the file's path, in lower case, or "" if there is none."""
        return ["", *(match[0] for match in QUANT.finditer(self.stem))][-1].lower()

    @property
    def words(self) -> set[str]:
        """The words of the file's path, other than its quantization."""
        return set(re.findall(r"[^\W_]+", QUANT.sub("", self.stem).lower()))

    @property
    def is_model(self) -> bool:
        name = PurePosixPath(self.stem).name
        # With a quantization, "imatrix" marks a model that was made with an importance matrix.
        is_importance_matrix = "imatrix" in name.lower() and not QUANT.search(name)
        return not (name.startswith(".") or _COMPANION.search(name) or is_importance_matrix)

    @property
    def distance_from_q4_k_m(self) -> tuple[int, int]:
        bits = int(re.findall(r"\d+", self.quant)[0])
        kind = next(i for i, kind in enumerate(_KINDS_IN_ORDER) if re.fullmatch(kind, self.quant))
        return (*_BITS_IN_ORDER, bits).index(bits), kind


def _models_among(filenames: Iterable[str]) -> list[_Candidate]:
    # The parts of a split file share one entry.
    files = {
        SPLIT.sub("", name).removesuffix(".gguf"): name
        for name in sorted(filenames)
        if name.endswith(".gguf")
    }
    return [each for stem, name in files.items() if (each := _Candidate(name, stem)).is_model]


def name_ggufs(filenames: Iterable[str]) -> dict[str, str]:
    """Gives each model's file, without any part number, under the :QUANT that would choose it."""
    models = _models_among(filenames)
    quants = [each.quant for each in models]
    names = {}
    for each in models:
        is_plain = each.quant and quants.count(each.quant) == 1 and "ud" not in each.words
        names[each.quant.upper() if is_plain else each.stem] = f"{each.stem}.gguf"
    return names


def ggufs_called(quant: str, filenames: Iterable[str]) -> list[str]:
    """Lists the files, without any part number, of the models that a :QUANT could mean."""
    return [f"{each.stem}.gguf" for each in _matching(_models_among(filenames), quant)]


def _matching(models: list[_Candidate], quant: str) -> list[_Candidate]:
    ending = re.compile(rf"(^|[-._/]){re.escape(quant.removesuffix('.gguf'))}$", re.IGNORECASE)
    by_ending = [each for each in models if ending.search(each.stem)]
    return by_ending or [each for each in models if each.quant == quant.lower()]


def choose_gguf(source: Source, quant: str, place: str) -> str | None:
    """Returns the file for `quant`, or None if the source holds no GGUF model.

    If `quant` is empty, it is the only model's file, or else the one nearest to Q4_K_M.
    """
    models = _models_among(source.filenames())
    if not models:
        return None
    if quant:
        matching = _matching(models, quant)
    else:
        matching = _defaults(models, may_mix_models=isinstance(source, Folder))

    # Q4_K_M means model-Q4_K_M rather than model-UD-Q4_K_M, but says nothing between two models.
    chosen = min(matching, key=lambda each: (len(each.stem), each.stem), default=None)
    if chosen is None or not all(chosen.words <= each.words for each in matching):
        shared = re.sub(r"[^-./]*$", "", os.path.commonprefix([each.stem for each in models]))  # noqa: RUF071
        offered = ", ".join(each.stem.removeprefix(shared) for each in models)
        problem = f"has no single file for {quant!r}" if quant else "has several GGUF models"
        raise source.lacking(f"{place} {problem}.", f"Give {place}:QUANT with one of {offered}.")
    if len(matching if quant else models) > 1:
        log.info("%s: using %s. Give %s:QUANT for another.", place, chosen.stem, place)
    return chosen.filename


def is_projector(filename: str) -> bool:
    name = PurePosixPath(filename).name
    return name.endswith(".gguf") and "mmproj" in name.lower() and not name.startswith(".")


def choose_projector(source: Source, model_file: str) -> str | None:
    """Returns the mmproj file that belongs to a model's file, going by their names."""
    names = [name for name in source.filenames() if name.endswith(".gguf")]
    projectors = [_Candidate(x, x.removesuffix(".gguf")) for x in filter(is_projector, names)]
    [model] = _models_among([model_file]) or [_Candidate(model_file, "")]
    fitting = [each for each in projectors if each.words - _PROJECTOR_WORDS <= model.words]
    if len({frozenset(each.words - _METHOD_WORDS) for each in _models_among(names)}) <= 1:
        fitting = fitting or projectors  # there is no other model that they could belong to

    def rank(each: _Candidate) -> tuple[int, int, str]:
        speed = (*_PROJECTOR_TYPES, each.quant).index(each.quant)
        return -len(each.words - _PROJECTOR_WORDS), speed, each.stem

    return min(fitting, key=rank).filename if fitting else None


def _defaults(models: list[_Candidate], may_mix_models: bool) -> list[_Candidate]:
    """Returns the files nearest to Q4_K_M, or none if their names show several models."""
    models = [each for each in models if not each.words & _DOUBTFUL_WORDS] or models
    if len(models) == 1:
        return models
    if may_mix_models and len({frozenset(each.words - _METHOD_WORDS) for each in models}) > 1:
        return []
    quantized = [each for each in models if each.quant]
    nearest = min((each.distance_from_q4_k_m for each in quantized), default=None)
    return [each for each in quantized if each.distance_from_q4_k_m == nearest]
