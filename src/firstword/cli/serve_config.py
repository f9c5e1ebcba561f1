"""Turns the arguments of `firstword serve`, and its config file, into the models to offer."""

import difflib
import os
import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from firstword.config import EngineOptions
from firstword.errors import OptionError
from firstword.files import read_text

if TYPE_CHECKING:
    from firstword.service.offers import Offer

_NAME = re.compile(r"\w[\w.:/@+-]{0,199}")
_ENGINE_KEYS = [option.name for option in fields(EngineOptions)]
_PATH_KEYS = ("calibration", "chat_template", "cache_dir")
# Each of the server's own keys has its types, and the words for them.
_SERVER_KEYS: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(
        ("host", "api_key", "request_memory", "log_format"), ((str,), "text in quotes")
    ),
    **dict.fromkeys(("port", "max_queue"), ((int,), "a whole number")),
    "drain_timeout": ((int, float), "a number"),
    "cors_origin": ((list,), "a list of origins"),
}


@dataclass
class Config:
    """A parsed config file. Its keys have underscores, and its relative paths are resolved."""

    server: dict[str, Any] = field(default_factory=dict)
    shared: dict[str, Any] = field(default_factory=dict)  # engine options for all the models
    models: dict[str, dict[str, Any]] = field(default_factory=dict)  # `model`, and own options


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> Config:
        try:
            top = tomllib.loads(read_text(self._path, OptionError))
        except tomllib.TOMLDecodeError as cause:
            raise OptionError(f"{self._path} is not valid TOML: {cause}.") from None
        top = self._table(top, "", [*_SERVER_KEYS, *_ENGINE_KEYS, "models"])
        config, models = Config(), top.pop("models", {})
        for key in top.keys() & _SERVER_KEYS.keys():
            config.server[key], (types, words) = top.pop(key), _SERVER_KEYS[key]
            if type(config.server[key]) not in types:
                self._refuse(key, f"must be {words}")
        config.shared = self._engine_options(top, "")
        if not isinstance(models, dict):
            self._refuse("models", "must hold a table for each model, such as [models.chat]")
        for name, table in models.items():
            where = f"models.{name}"
            if not _NAME.fullmatch(name):
                self._refuse(where, "needs a name of letters, digits and any of . : / @ + -")
            own = {"model": table} if isinstance(table, str) else table
            own = self._table(own, f"{where}.", ["model", *_ENGINE_KEYS])
            if not isinstance(model := own.pop("model", None), str) or not model:
                self._refuse(f"{where}.model", "must be a hub id or a path, in quotes")
            config.models[name] = self._engine_options(own, f"{where}.") | {
                "model": self._place(model)
            }
        return config

    def _table(self, given: object, prefix: str, known: Collection[str]) -> dict[str, Any]:
        if not isinstance(given, dict):
            self._refuse(prefix.removesuffix("."), "must be a table")
        table = {}
        for spelled, value in given.items():
            if (key := spelled.replace("-", "_")) == "no_prefix_cache" and type(value) is bool:
                key, value = "prefix_cache", not value
            if key not in known:
                close = difflib.get_close_matches(key, known, n=1)
                hint = f"Did you mean {close[0].replace('_', '-')}?" if close else ""
                if key in _SERVER_KEYS:
                    hint = "It belongs at the top of the file, before any table."
                if isinstance(value, dict) and prefix and not close:
                    hint = 'A name with a dot needs quotes, as in [models."llama3.2"].'
                raise OptionError(
                    f"{self._path}: there is no key {prefix}{spelled}. {hint}".strip()
                )
            if key in table:
                self._refuse(prefix + spelled, "is given twice")
            table[key] = value
        return table

    def _engine_options(self, table: dict[str, Any], prefix: str) -> dict[str, Any]:
        for key, value in table.items():
            try:
                EngineOptions.resolve({key: value})
            except OptionError as cause:
                raise OptionError(f"{self._path}: {prefix}{cause}") from None
            if key in _PATH_KEYS:
                table[key] = self._path.parent / os.path.expanduser(str(value))
            elif key == "draft" and value not in ("off", "lookup"):
                table[key] = self._place(str(value))
            elif key == "lora":
                adapters = EngineOptions.resolve({key: value}).lora or {}
                table[key] = {name: self._place(place) for name, place in adapters.items()}
        return table

    def _place(self, model: str) -> str:
        """Resolves a path from the config file's folder, and leaves a hub id as it is."""
        from firstword.checkpoint.locate import is_hub_id, is_local, split_quant

        beside = os.path.join(self._path.parent, os.path.expanduser(model))
        is_path = is_local(beside) or not is_hub_id(split_quant(model)[0])
        return os.path.abspath(beside) if is_path else model

    def _refuse(self, key: str, problem: str) -> NoReturn:
        raise OptionError(f"{self._path}: {key} {problem}.")


def read_config(path: Path) -> Config:
    return _Reader(path).read()


def shared_options(config: Config, flags: Mapping[str, object]) -> dict[str, object]:
    """Merges the options for all models: a flag beats a variable, which beats the config file."""

    def is_set(key: str) -> bool:
        return any(os.environ.get(f"FIRSTWORD_{no}{key.upper()}") for no in ("", "NO_"))

    options = {key: value for key, value in config.shared.items() if not is_set(key)}
    return options | {key: value for key, value in flags.items() if value is not None}


def make_offers(
    arguments: Sequence[str], config: Config, shared: Mapping[str, object]
) -> list["Offer"]:
    """Lists the models. A model's own table overrides `shared`, which must hold no adapter."""
    from firstword.checkpoint.locate import is_local
    from firstword.service.offers import Offer

    offers, are_several = [], len(arguments) + len(config.models) > 1
    for argument in arguments:
        name, _, model = argument.partition("=")
        if not model or is_local(argument) or not _NAME.fullmatch(name):
            name = model = argument
        offers.append(Offer(name, model, shared, are_several))
    for name, table in config.models.items():
        own = {key: value for key, value in table.items() if key != "model"}
        shares_context = are_several and "max_context" not in own
        offers.append(Offer(name, table["model"], {**shared, **own}, shares_context))
    return offers


def with_adapters(
    offers: Sequence["Offer"], adapters: Mapping[str, str], bases: Mapping[str, str | None]
) -> list["Offer"]:
    """Gives each adapter to the first model that is its base. `bases` is by the adapter's name."""
    from firstword.checkpoint.locate import is_named

    offers = list(offers)
    for name, place in adapters.items():
        base = bases.get(name)
        fitting = [i for i, each in enumerate(offers) if base and each.model == base]
        fitting += [i for i, each in enumerate(offers) if base and is_named(each.model, base)]
        if len(offers) == 1:
            fitting = [0]
        if not fitting:
            made_for = f"was made for {base}, which is not among the models"
            raise OptionError(
                f"The adapter {name} {made_for if base else 'does not name its base model'}. Serve "
                "its base, or list it under a model's `lora` in a --config file."
            )
        if name in offers[fitting[0]].adapters:
            raise OptionError(f"Two adapters are called {name}. Give each its own name.")
        offers[fitting[0]] = offers[fitting[0]].with_adapter(name, place)
    return offers


def require_distinct_names(offers: Sequence["Offer"]) -> None:
    names = [name for offer in offers for name in (offer.name, *offer.adapters)]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise OptionError(f"Two models or adapters are called {twice}. Give each its own name.")
