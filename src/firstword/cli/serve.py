"""`firstword serve`: the OpenAI-compatible server."""

import os
import sys
from typing import Annotated

import typer

from firstword.cli.options import Model, with_engine_options
from firstword.cli.terminal import notice
from firstword.config import EngineOptions, parse_bytes
from firstword.errors import OptionError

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


@with_engine_options
def serve(
    model: Model,
    host: Annotated[str, typer.Option(envvar="FIRSTWORD_HOST", help="Address.")] = "127.0.0.1",
    port: Annotated[
        int,
        typer.Option(
            envvar="FIRSTWORD_PORT", parser=_port, metavar="PORT", help="0 takes a free one."
        ),
    ] = _DEFAULT_PORT,
    api_key: Annotated[
        str | None, typer.Option(envvar="FIRSTWORD_API_KEY", help="Require this bearer token.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="Let this origin's pages call us. May be repeated."),
    ] = None,
    max_queue: Annotated[
        int, typer.Option(min=1, help="With this many waiting, further requests get 429.")
    ] = 256,
    request_memory: Annotated[
        str, typer.Option(metavar="SIZE", help="What all open requests may hold, besides KV.")
    ] = "512MiB",
    drain_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds that open requests get after SIGTERM.")
    ] = 30,
    **options: object,
) -> None:
    """Serve MODEL over the OpenAI API."""
    EngineOptions.resolve(options)  # refuse a mistake before taking the port
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise OptionError("--api-key is empty or has spaces around it.")
    if (request_bytes := parse_bytes(request_memory) or 0) < _LEAST_REQUEST_BYTES:
        raise OptionError("--request-memory must be a size of at least 1MiB, such as 512MiB.")

    from firstword.server.launch import Server
    from firstword.server.state import ServerOptions
    from firstword.service.opening import open_service

    settings = ServerOptions(
        host, port, api_key, tuple(cors_origin or ()), max_queue, drain_timeout, request_bytes
    )
    # The engine takes the GIL back after each native call, and by default would wait 5 ms for it.
    sys.setswitchinterval(0.001)
    server = Server(settings, lambda: open_service(model, options))
    server.serve_until_stopped()
    if server.state.service is None:
        os._exit(0)  # a normal exit would wait for the download or the packing
