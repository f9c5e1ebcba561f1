"""Declares the flags that commands share, including one for each engine option."""

import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Annotated, Any, TypeVar

import typer

from firstword.config import EngineOptions
from firstword.errors import RequestError

Command = TypeVar("Command", bound=Callable[..., None])
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub id, a folder, a .gguf file or repo:QUANT.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Raw = Annotated[bool, typer.Option("--raw", help="Use no chat template.")]
System = Annotated[str | None, typer.Option(help="A system message.")]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy.")]
TopP = Annotated[float | None, typer.Option(help="Keep this much probability.")]
TopK = Annotated[int | None, typer.Option(help="Keep this many tokens.")]
MinP = Annotated[
    float | None, typer.Option(help="Drop tokens below this fraction of the top probability.")
]
Seed = Annotated[int | None, typer.Option(help="The same seed gives the same answer.")]
Stop = Annotated[list[str] | None, typer.Option(metavar="TEXT", help="End here. May be repeated.")]


def opening_messages(system: str | None, raw: bool) -> list[dict[str, str]]:
    if raw and system is not None:
        raise RequestError("--system needs the chat template. Drop it or --raw.")
    return [] if system is None else [{"role": "system", "content": system}]


def _negate(given: bool | None) -> bool | None:
    return False if given else None


def _parameter(option: Field[Any]) -> inspect.Parameter:
    flag, about = option.name.replace("_", "-"), option.metadata
    annotation: object
    if option.default is True:
        annotation = Annotated[
            bool | None, typer.Option(f"--no-{flag}", help=about["help"], callback=_negate)
        ]
    else:
        text = about["help"] + (f" Default: {option.default}." if option.default else "")
        declared = typer.Option(f"--{flag}", metavar=about["metavar"], help=text)
        annotation = Annotated[str | None, declared]
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(option.name, kind, default=None, annotation=annotation)


def with_engine_options(command: Command) -> Command:
    """Adds a flag for each engine option to the signature that Typer reads from a command.

    The command receives them in **options, for `EngineOptions.resolve` to parse. A flag that was
    not given is None.
    """
    signature = inspect.signature(command)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    added = [_parameter(option) for option in fields(EngineOptions)]
    command.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
    command.__annotations__ = {p.name: p.annotation for p in own + added}
    return command
