"""The `firstword` command. Results go to stdout; everything else goes to stderr.

Each subcommand has a module that declares its flags, calls the packages below and prints what they
return. This is the top layer: it may import any package, and none imports it. Commands import the
engine inside their functions, so that `--help` starts quickly.
"""

import gc
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import Annotated

import typer

from firstword import __version__
from firstword.cli.bench import bench
from firstword.cli.cache import cache
from firstword.cli.embed import embed
from firstword.cli.eval import evaluate
from firstword.cli.explain import explain
from firstword.cli.help import SectionedCommand
from firstword.cli.models import list_models, remove_models
from firstword.cli.plan import plan
from firstword.cli.pull import pull
from firstword.cli.run import run
from firstword.cli.serve import serve
from firstword.cli.terminal import printable
from firstword.errors import FirstwordError

_START_UP_S = 2.0

app = typer.Typer(
    help="Run open-weight language models on a CPU or an NVIDIA GPU.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "run": run,
    "serve": serve,
    "embed": embed,
    "bench": bench,
    "eval": evaluate,
    "plan": plan,
    "explain": explain,
    "pull": pull,
    "list": list_models,
    "rm": remove_models,
    "cache": cache,
}
for name, command in _COMMANDS.items():
    app.command(name, cls=SectionedCommand)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"firstword {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def _postpone_garbage_collection() -> None:
    """Starting up makes many objects and little garbage. Collecting would take a tenth of it."""
    gc.disable()
    timer = threading.Timer(_START_UP_S, gc.enable)
    timer.daemon = True
    timer.start()


def main() -> None:
    _postpone_garbage_collection()
    # NumPy's BLAS would start a spinning thread on each of the cores that the kernels need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    log = logging.getLogger("firstword")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        app(prog_name="firstword")
    except FirstwordError as error:
        sys.exit(f"firstword: {printable(str(error))}")
