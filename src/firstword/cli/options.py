"""Declares the flags that commands share, including one for each engine option."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import Field, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from firstword.config import EngineOptions
from firstword.errors import OptionError, RequestError

Command = TypeVar("Command", bound=Callable[..., None])
SAMPLING, BATCHES, SERVER = "Sampling", "Batches", "Server"  # these are sections of --help
_ENGINE_SECTIONS = {
    "Model": "weights calibration lora chat_template reasoning_effort revision cache_dir",
    "Memory": "kv_cache kv_memory max_context prefix_cache disk_cache",
    "Speed": "device threads tpot_target image_tokens draft draft_weights backend",
    "Several processes": "tensor_parallel pipeline_parallel replicas prefill_replicas hosts",
}


def complete_model(incomplete: str) -> list[str]:
    """Completes the name of a stored model. If none matches, the shell offers file paths."""
    from firstword.checkpoint.stored import stored_names

    return [name for name in stored_names(packed=[]) if name.startswith(incomplete)]


def _sampling(about: str, metavar: str | None = None) -> Any:
    return typer.Option(help=about, metavar=metavar, rich_help_panel=SAMPLING)


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A hub id, a folder, a .gguf file or repo:QUANT.",
        autocompletion=complete_model,
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
CacheDir = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Default: ~/.cache/firstword.")
]
Raw = Annotated[bool, typer.Option("--raw", help="Use no chat template.")]
System = Annotated[str | None, typer.Option(help="A system message.")]
Temperature = Annotated[float | None, _sampling("0 is greedy.")]
TopP = Annotated[float | None, _sampling("Keep this much probability.")]
TopK = Annotated[int | None, _sampling("Keep this many tokens.")]
MinP = Annotated[float | None, _sampling("Drop tokens below this fraction of the top probability.")]
Seed = Annotated[int | None, _sampling("The same seed gives the same answer.")]
Stop = Annotated[list[str] | None, _sampling("End here. May be repeated.", "TEXT")]


def opening_messages(system: str | None, raw: bool) -> list[dict[str, str]]:
    if raw and system is not None:
        raise RequestError("--system needs the chat template. Drop it or --raw.")
    return [] if system is None else [{"role": "system", "content": system}]


def _negate(given: bool | None) -> bool | None:
    return False if given else None


def read_adapters(given: object) -> dict[str, str] | None:
    """Turns the values of the flag --lora into the mapping that the option takes."""
    pairs = [each.partition("=")[::2] for each in given] if isinstance(given, list) else []
    for name, place in pairs:
        if not name or not place:
            raise OptionError(f"--lora takes NAME=PATH or NAME=HUB_ID, not {name or place!r}.")
        if [other for other, _ in pairs].count(name) > 1:
            raise OptionError(f"--lora names {name!r} twice. Give each adapter its own name.")
    return dict(pairs) or None


def _parameter(option: Field[Any]) -> inspect.Parameter:
    flag, about = option.name.replace("_", "-"), option.metadata
    [section] = (title for title, names in _ENGINE_SECTIONS.items() if option.name in names.split())
    declare = partial(typer.Option, rich_help_panel=section)
    annotation: object
    if option.default is True:
        declared = declare(f"--no-{flag}", help=about["help"], callback=_negate)
        annotation = Annotated[bool | None, declared]
    else:
        text = about["help"] + (f" Default: {option.default}." if option.default else "")
        declared = declare(f"--{flag}", metavar=about["metavar"], help=text)
        is_list = option.name == "lora"
        annotation = (
            Annotated[list[str] | None, declared] if is_list else Annotated[str | None, declared]
        )
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(option.name, kind, default=None, annotation=annotation)


def with_engine_options(command: Command) -> Command:
    """Adds a flag for each engine option but `lora` to the signature that Typer reads.

    The command receives them in **options, for `EngineOptions.resolve` to parse. A flag that was
    not given is None.
    """
    return _with_flags(command, [each for each in fields(EngineOptions) if each.name != "lora"])


def with_engine_options_and_lora(command: Command) -> Command:
    """Adds every engine flag. The command must pass options["lora"] to `read_adapters`."""
    return _with_flags(command, fields(EngineOptions))


def _with_flags(command: Command, options: Iterable[Field[Any]]) -> Command:
    signature = inspect.signature(command)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    added = list(map(_parameter, options))
    command.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
    command.__annotations__ = {p.name: p.annotation for p in own + added}
    return command
