"""`firstword serve`: the server, for one model or several."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from firstword.cli import options as flags
from firstword.cli import serve_config
from firstword.cli.logs import LogFormat, format_logs
from firstword.cli.serve_config import Config
from firstword.cli.terminal import notice
from firstword.config import EngineOptions, parse_bytes
from firstword.errors import OptionError

if TYPE_CHECKING:
    from firstword.service.registry import Registry

_CONFIG = "firstword.config"  # a key in the command's context
_DEFAULT_PORT = 8000
_LEAST_REQUEST_BYTES = 1 << 20  # less is a forgotten unit, and would refuse nearly every request


def _port(value: str | int) -> int:
    text = str(value)
    if text.startswith("tcp://") and text == os.environ.get("FIRSTWORD_PORT"):
        notice("Ignoring FIRSTWORD_PORT, which Kubernetes sets for a Service named firstword.")
        return _DEFAULT_PORT
    if not 0 <= (port := int(text)) <= 65535:
        raise typer.BadParameter("A port is a number from 0 to 65535.")
    return port


def _read_config(context: typer.Context, path: Path | None) -> Path | None:
    """Reads --config before the other flags, which take the file's values as their defaults."""
    if path:
        context.meta[_CONFIG] = config = serve_config.read_config(path)
        context.default_map = config.server
    return path


def _server_flag(about: str, **more: Any) -> Any:
    return typer.Option(help=about, rich_help_panel=flags.SERVER, **more)


@flags.with_engine_options_and_lora
def serve(
    context: typer.Context,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[[NAME=]MODEL]...",
            help="Default: every model on this machine.",
            autocompletion=flags.complete_model,
        ),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A TOML file of models, each with its own options.",
            callback=_read_config,
            is_eager=True,
        ),
    ] = None,
    host: Annotated[str, _server_flag("Address.", envvar="FIRSTWORD_HOST")] = "127.0.0.1",
    port: Annotated[
        int,
        _server_flag("0 takes a free one.", envvar="FIRSTWORD_PORT", parser=_port, metavar="PORT"),
    ] = _DEFAULT_PORT,
    api_key: Annotated[
        str | None, _server_flag("Require this bearer token.", envvar="FIRSTWORD_API_KEY")
    ] = None,
    cors_origin: Annotated[
        list[str] | None,
        _server_flag("Let this origin's pages call us. May be repeated.", metavar="ORIGIN"),
    ] = None,
    max_queue: Annotated[
        int, _server_flag("With this many waiting, further requests get 429.", min=1)
    ] = 256,
    request_memory: Annotated[
        str, _server_flag("What all open requests may hold, besides KV.", metavar="SIZE")
    ] = "512MiB",
    drain_timeout: Annotated[
        float, _server_flag("Seconds that open requests get after SIGTERM.", min=0)
    ] = 30,
    log_format: Annotated[LogFormat, _server_flag("json writes JSON lines.")] = LogFormat.text,
    **options: object,
) -> None:
    """Serve models over the APIs of OpenAI, Anthropic and Ollama."""
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise OptionError("--api-key is empty or has spaces around it.")
    if (request_bytes := parse_bytes(request_memory) or 0) < _LEAST_REQUEST_BYTES:
        raise OptionError("--request-memory must be a size of at least 1MiB, such as 512MiB.")
    format_logs(log_format)
    options["lora"] = flags.read_adapters(options["lora"])
    registry = _make_registry(models or [], context.meta.get(_CONFIG, Config()), options)

    from firstword.server.launch import Server
    from firstword.server.state import ServerOptions

    settings = ServerOptions(
        host=host,
        port=port,
        api_key=api_key,
        cors_origins=tuple(cors_origin or ()),
        max_queue=max_queue,
        drain_timeout_s=drain_timeout,
        request_memory_bytes=request_bytes,
    )
    # The engine takes the GIL back after each native call, and by default would wait 5 ms for it.
    sys.setswitchinterval(0.001)
    Server(settings, registry).serve_until_stopped()
    if registry.is_loading:
        os._exit(0)  # a normal exit would wait for the download or the packing


def _make_registry(arguments: list[str], config: Config, given: dict[str, object]) -> "Registry":
    """Lists the models to serve, and refuses any mistake in them before the port is bound."""
    shared = serve_config.shared_options(config, given)
    resolved = EngineOptions.resolve(shared)

    from firstword.checkpoint.locate import locate_adapter
    from firstword.service.discovery import Discovery
    from firstword.service.registry import Registry

    adapters = {**config.shared.get("lora", {}), **(resolved.lora or {})}
    shared["lora"] = {}  # or the variable would give every model every adapter
    offers = serve_config.make_offers(arguments, config, shared)
    bases = {}
    if len(offers) != 1:
        bases = {name: locate_adapter(place, resolved).base for name, place in adapters.items()}
    if offers:
        offers = serve_config.with_adapters(offers, adapters, bases)
        serve_config.require_distinct_names(offers)
        return Registry(offers)
    discovery = Discovery(shared)
    found = serve_config.with_adapters(discovery.offers(), adapters, bases)
    serve_config.require_distinct_names(found)
    adapted = {offer.name: offer for offer in found if offer.adapters}
    return Registry(
        list(adapted.values()), lambda: [adapted.get(x.name, x) for x in discovery.offers()]
    )
