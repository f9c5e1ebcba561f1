"""Opens the kind of service that a model needs."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from firstword.checkpoint.adapter import IsAdapterError
from firstword.checkpoint.checkpoint import Checkpoint
from firstword.checkpoint.locate import locate
from firstword.config import EngineOptions
from firstword.errors import ModelError, RequestError
from firstword.service.base import BaseService
from firstword.service.drafting import open_with_drafters
from firstword.service.encoder import EncoderService
from firstword.service.service import Service
from firstword.worker.model_files import is_encoder

log = logging.getLogger("firstword")


class Located(NamedTuple):
    """A model's files. If an adapter was named, they are its base's, and `options` load it."""

    model: str
    checkpoint: Checkpoint
    options: EngineOptions
    default_adapter: str | None = None


def locate_with_base(model: str, options: EngineOptions, refresh: bool = False) -> Located:
    try:
        return Located(model, locate(model, options, refresh), options)
    except IsAdapterError as error:
        if not (base := error.adapter.base):
            raise
    options = replace(options, lora={**(options.lora or {}), model: model})
    try:
        return Located(base, locate(base, options, refresh), options, default_adapter=model)
    except ModelError as cause:
        raise ModelError(
            f"The adapter {model} was made for {base}. {cause} To choose its base, give that as "
            f"the model, with --lora NAME={model}."
        ) from None


def open_service(model: str, given_options: Mapping[str, object]) -> BaseService:
    model, checkpoint, options, adapter = locate_with_base(
        model, EngineOptions.resolve(given_options)
    )
    if is_encoder(checkpoint):
        return EncoderService(model, options, checkpoint)
    given = {**given_options, "lora": options.lora}
    return Service(model, given, checkpoint=checkpoint, default_adapter=adapter)


def open_for_a_program(model: str, given_options: Mapping[str, object]) -> BaseService:
    """Opens a service whose callers, unlike a server's clients, may name images by their paths."""
    service = open_service(model, given_options)
    if isinstance(service, Service):
        service.trust_callers()
    return service


def pack_ahead(model: str, options: EngineOptions) -> bool:
    """Fetches a model's newest version and packs it. Returns whether the result was kept."""
    model, checkpoint, options, adapter = locate_with_base(model, options, refresh=True)
    if is_encoder(checkpoint):
        return EncoderService(model, options, checkpoint).kept_on_disk
    opened, _ = open_with_drafters(
        model, options, refresh=True, checkpoint=checkpoint, default_adapter=adapter
    )
    try:
        is_tower_kept = not opened.vision or opened.vision.load(may_download=True).kept_on_disk
    except RequestError as error:
        log.warning("%s", error)
        is_tower_kept = True  # there is none to keep
    return opened.kept_on_disk and is_tower_kept


def generating(service: BaseService) -> Service:
    """Returns the service, or raises if its model generates no text."""
    if not isinstance(service, Service):
        raise service.wrong_model("generates no text", "a language model")
    return service
