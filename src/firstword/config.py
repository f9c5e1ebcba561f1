"""Declares each engine option once, for the CLI flag, `LLM` keyword and FIRSTWORD_* variable."""

import difflib
import json
import math
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from firstword.errors import OptionError

_UNIT_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


@dataclass(frozen=True)
class KVMemory:
    """The requested size of the KV pool, counted in tokens or else in bytes."""

    amount: int
    in_tokens: bool

    def __str__(self) -> str:
        return f"{self.amount}tokens" if self.in_tokens else str(self.amount)


# An option's parser takes text. It raises a ValueError whose message completes the sentence
# "<option> must be ...".
def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text

    return parse


def _count(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\d{1,12}", text) or not least <= int(text) <= most:
            raise ValueError(f"a whole number from {least} to {most}")
        return int(text)

    return parse


def _milliseconds(text: str) -> float:
    match = re.fullmatch(r"(\d*\.?\d+)\s*(ms)?", text)
    if not match or not 0 < float(match[1]) < math.inf:
        raise ValueError("a positive number of milliseconds")
    return float(match[1])


def _switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("true or false")
    return text.lower() in ("1", "true", "yes", "on")


def parse_bytes(text: str) -> int | None:
    """Parses a size such as 2GiB, or returns None. G and GiB are binary, and GB is decimal."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*([a-z]*)", text.lower())
    return (
        int(float(match[1]) * _UNIT_BYTES[match[2]]) if match and match[2] in _UNIT_BYTES else None
    )


def _kv_memory(text: str) -> KVMemory:
    if match := re.fullmatch(r"(\d{1,15})\s*tokens", text.lower()):
        return KVMemory(int(match[1]), in_tokens=True)
    if (amount := parse_bytes(text)) is None:
        raise ValueError("a size such as 512MiB, 2GiB or 4096tokens")
    return KVMemory(amount, in_tokens=False)


def _size(text: str) -> int:
    if (amount := parse_bytes(text)) is None:
        raise ValueError("a size such as 20GiB")
    return amount


def _kv_format(text: str) -> str:
    match = re.fullmatch(r"(f16|q8|turbo[34])(?:/(f16|q8|turbo[34]))?", text)
    if not match:
        raise ValueError("f16, q8, turbo4, turbo3, or keys/values such as q8/turbo4")
    return match[1] if match[1] == match[2] else text


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?", text):
        raise ValueError("cpu, cuda, or a GPU's number such as cuda:1")
    return text


def _hosts(text: str) -> tuple[str, ...]:
    hosts = tuple(host.strip() for host in text.split(",")) if text else ()
    if not all(re.fullmatch(r"\w[\w.-]*", host, re.ASCII) for host in hosts):
        raise ValueError("host names or IPv4 addresses, separated by commas")
    return hosts


def _adapters(text: str) -> dict[str, str] | None:
    """Parses a JSON object, which is how a mapping arrives, or NAME=PATH pairs with commas."""
    wanted = "NAME=PATH or NAME=HUB_ID, with another name for each adapter"
    try:
        pairs = json.loads(text).items() if text.startswith("{") else None
    except ValueError:
        raise ValueError(wanted) from None
    if pairs is None:
        pairs = [each.strip().partition("=")[::2] for each in text.split(",") if each]
    if not all(isinstance(place, str) and name and place for name, place in pairs):
        raise ValueError(wanted)
    if len(dict(pairs)) < len(pairs):
        raise ValueError(wanted)
    return dict(pairs) or None


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


_WEIGHTS = _one_of("auto", "full", "q8", "q4")


def _option(default: object, parse: Callable[[str], object], metavar: str, help: str) -> Any:
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "help": help})


@dataclass(frozen=True)
class EngineOptions:
    device: str = _option("cpu", _device, "NAME", "cpu, cuda (the first NVIDIA GPU) or cuda:N.")
    weights: str = _option(
        "auto",
        _WEIGHTS,
        "FORMAT",
        "auto (GGUF as stored, else q8), full (the checkpoint's own floats), q8 or q4.",
    )
    kv_cache: str = _option(
        "f16", _kv_format, "FORMAT", "f16, q8, turbo4, turbo3, or keys/values such as q8/turbo4."
    )
    calibration: Path | None = _option(
        None, _path, "FILE", "Text to fit q4 and the turbo formats to, instead of the built-in one."
    )
    kv_memory: KVMemory | None = _option(
        None,
        _kv_memory,
        "SIZE",
        "Size of the KV pool, such as 512MiB or 4096tokens. Default: what is safely left.",
    )
    max_context: int | None = _option(
        None, _count(2, 1 << 24), "TOKENS", "Longest prompt plus answer. Default: the model's."
    )
    image_tokens: int | None = _option(
        None,
        _count(1, 8192),
        "TOKENS",
        "The most tokens that one image may take. Default: the model's, up to 2048.",
    )
    threads: int | None = _option(
        None, _count(1, 1024), "COUNT", "Default: the physical cores that we may use."
    )
    tpot_target: float | None = _option(
        None,
        _milliseconds,
        "MS",
        "Longest step while anybody is decoding. Default: four decode steps.",
    )
    prefix_cache: bool = _option(True, _switch, "", "Compute every prompt from its first token.")
    disk_cache: int | None = _option(
        None,
        _size,
        "SIZE",
        "Keep this much of prompts' KV under --cache-dir. It reveals the prompts.",
    )
    draft: str = _option(
        "lookup",
        str,
        "HOW",
        "Where draft tokens come from: off, lookup (the request's own text) or a MODEL.",
    )
    draft_weights: str = _option("q4", _WEIGHTS, "FORMAT", "--weights of a draft model.")
    lora: Mapping[str, str] | None = _option(
        None, _adapters, "NAME=PATH", "A LoRA adapter, from a path or the hub. May be repeated."
    )
    chat_template: Path | None = _option(
        None, _path, "FILE", "A Jinja chat template to use instead of the model's."
    )
    reasoning_effort: str | None = _option(
        None,
        _one_of("none", "low", "medium", "high"),
        "LEVEL",
        "none turns thinking off; low, medium and high turn it on. Default: the template's choice.",
    )
    revision: str = _option("main", str, "NAME", "Branch, tag or commit of a hub model.")
    cache_dir: Path | None = _option(
        None, _path, "FOLDER", "Where packed weights are kept. Default: ~/.cache/firstword."
    )
    backend: str = _option(
        "native", _one_of("native", "reference"), "NAME", "native, or reference (NumPy, slow)."
    )
    tensor_parallel: int = _option(1, _count(1, 1024), "COUNT", "Ranks that share every layer.")
    pipeline_parallel: int = _option(
        1, _count(1, 1024), "COUNT", "Stages, each with a run of layers."
    )
    replicas: int = _option(1, _count(1, 1024), "COUNT", "Engines behind the one endpoint.")
    prefill_replicas: int = _option(
        0, _count(0, 1024), "COUNT", "Further engines that only compute prompts."
    )
    hosts: tuple[str, ...] = _option(
        (), _hosts, "A,B", "Where the ranks run, in order. Default: this host."
    )

    @property
    def gpu_index(self) -> int | None:
        """The number of the GPU to run on, or None for the CPU."""
        return None if self.device == "cpu" else int(self.device.partition(":")[2] or 0)

    @property
    def is_parallel(self) -> bool:
        ranks = self.tensor_parallel * self.pipeline_parallel * self.replicas
        return ranks > 1 or self.prefill_replicas > 0 or bool(self.hosts)

    def in_one_process(self) -> "EngineOptions":
        """Returns these options with every kind of multi-process parallelism turned off."""
        ones = {"tensor_parallel": 1, "pipeline_parallel": 1, "replicas": 1}
        return replace(self, prefill_replicas=0, hosts=(), **ones)  # type: ignore[arg-type]

    def spelled(self) -> dict[str, str]:
        """Returns the options that are set, as text that `resolve` parses back to equal values."""
        return {name: _as_text(value) for name, value in vars(self).items() if value is not None}

    @property
    def cache_folder(self) -> Path:
        usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
        base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual)
        return self.cache_dir or Path(base) / "firstword"

    @classmethod
    def resolve(cls, given: Mapping[str, object]) -> "EngineOptions":
        """Takes each option from `given`, else from the environment. None means not given."""
        declared = {option.name: option for option in fields(cls)}
        for name in given.keys() - declared.keys():
            close = difflib.get_close_matches(name, declared, n=1) or declared
            raise OptionError(f"There is no option {name!r}. Try {', '.join(close)}.")
        values = {}
        for name, option in declared.items():
            source, value = name.replace("_", "-"), given.get(name)
            if value is None:
                source = f"FIRSTWORD_{name.upper()}"
                value = os.environ.get(source) or None
            # A switch that is on by default has a negative flag, so it has a negative variable too.
            if value is None and option.default is True:
                source = f"FIRSTWORD_NO_{name.upper()}"
                text = os.environ.get(source)
                value = not _parse(_switch, text, source) if text else None
            if value is not None:
                values[name] = _parse(option.metadata["parse"], _as_text(value), source)
        options = cls(**values)
        if options.disk_cache and not options.prefix_cache:
            raise OptionError("disk-cache is part of the prefix cache. Leave out no-prefix-cache.")
        if options.backend == "reference" and options.device != "cpu":
            raise OptionError(
                "The reference backend runs on the CPU. Leave out --backend, or use --device cpu."
            )
        return options


def _as_text(value: object) -> str:
    if isinstance(value, Mapping):
        return json.dumps({str(key): each for key, each in value.items()}, default=str)
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _parse(parse: Callable[[str], Any], text: str, source: str) -> Any:
    try:
        return parse(text.strip())
    except ValueError as wanted:
        raise OptionError(f"{source} must be {wanted}, not {text!r}.") from None
