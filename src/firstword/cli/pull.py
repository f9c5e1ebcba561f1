"""`firstword pull`: download and pack ahead of time."""

from firstword.cli.options import Model, read_adapters, with_engine_options_and_lora
from firstword.config import EngineOptions
from firstword.errors import FirstwordError


@with_engine_options_and_lora
def pull(model: Model, **options: object) -> None:
    """Download MODEL, or its newest version, and pack it so that later starts are quick."""
    from firstword.service.opening import pack_ahead

    options["lora"] = read_adapters(options["lora"])
    if not pack_ahead(model, EngineOptions.resolve(options)):
        raise FirstwordError("The packed weights were not kept. Give a writable --cache-dir.")
