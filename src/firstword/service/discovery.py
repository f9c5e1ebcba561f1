"""Finds the models that are on this machine and can run, without asking the hub."""

import logging
import os
from collections.abc import Mapping

from firstword.checkpoint.store import Store
from firstword.checkpoint.stored import Stored, stored_names
from firstword.config import EngineOptions
from firstword.service.offers import ModelFacts, Offer

log = logging.getLogger("firstword")


class Discovery:
    """Lists the stored models. It reads a model's files again only when their size has changed."""

    def __init__(self, options: Mapping[str, object]) -> None:
        self._options = options
        self._store = Store(EngineOptions.resolve(options).cache_folder)
        self._known: dict[tuple[str, int, bool], ModelFacts | None] = {}

    def facts(self) -> dict[str, ModelFacts | None]:
        """Gives each stored model by name, with None if it is unfinished or not supported."""
        # The user's own files have no download, so a key also says whether they are still there.
        names = stored_names(self._store.entries())
        keys = [(name, Stored(name).download_bytes, os.path.exists(name)) for name in names]
        if set(keys) != self._known.keys():  # an adapter's base may have arrived
            self._known = {key: facts for key, facts in self._known.items() if facts}
        self._known = {
            key: self._known[key] if key in self._known else self._read(key[0]) for key in keys
        }
        return {name: facts for (name, _, _), facts in self._known.items()}

    def offers(self) -> list[Offer]:
        return [self._offer(name) for name, facts in self.facts().items() if facts]

    def _offer(self, name: str) -> Offer:
        return Offer(name, name, self._options, shares_context=True)

    def _read(self, name: str) -> ModelFacts | None:
        try:
            return self._offer(name).read_facts()
        except Exception as error:  # other programs keep files of any kind in the same cache
            log.debug("%s cannot run: %s", name, error)
            return None
