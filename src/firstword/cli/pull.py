"""`firstword pull`: download and pack ahead of time."""

from firstword.cli.options import Model, with_engine_options
from firstword.config import EngineOptions
from firstword.errors import FirstwordError


@with_engine_options
def pull(model: Model, **options: object) -> None:
    """Download MODEL, or its newest version, and pack it so that later starts are quick."""
    from firstword.service.opening import pack_ahead

    if not pack_ahead(model, EngineOptions.resolve(options)):
        raise FirstwordError("The packed weights were not kept. Give a writable --cache-dir.")
