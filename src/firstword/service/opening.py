"""Opens the kind of service that a model needs."""

from collections.abc import Mapping

from firstword.checkpoint.locate import locate
from firstword.config import EngineOptions
from firstword.service.base import BaseService
from firstword.service.drafting import open_with_drafters
from firstword.service.encoder import EncoderService
from firstword.service.service import Service
from firstword.worker.model_files import is_encoder


def open_service(model: str, given_options: Mapping[str, object]) -> BaseService:
    options = EngineOptions.resolve(given_options)
    checkpoint = locate(model, options)
    if is_encoder(checkpoint):
        return EncoderService(model, options, checkpoint)
    return Service(model, given_options, checkpoint=checkpoint)


def pack_ahead(model: str, options: EngineOptions) -> bool:
    """Fetches a model's newest version and packs it. Returns whether the result was kept."""
    checkpoint = locate(model, options, refresh=True)
    if is_encoder(checkpoint):
        return EncoderService(model, options, checkpoint).kept_on_disk
    return open_with_drafters(model, options, refresh=True, checkpoint=checkpoint)[0].kept_on_disk


def generating(service: BaseService) -> Service:
    """Returns the service, or raises if its model generates no text."""
    if not isinstance(service, Service):
        raise service.wrong_model("generates no text", "a language model")
    return service
