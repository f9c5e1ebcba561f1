"""Finds the model, and the adapter, that a request means by a name."""

from collections.abc import Iterator
from typing import NamedTuple

from firstword.errors import RequestError
from firstword.service.base import BaseService
from firstword.service.offers import Task
from firstword.service.registry import Entry, Registry

_LISTED_CHARS = 2000


class UnknownModelError(RequestError):
    """A request names a model that is not served. The message lists those that are."""


class Choice(NamedTuple):
    name: str
    entry: Entry
    adapter: str | None = None


class Served(NamedTuple):
    """A loaded model as one request sees it."""

    service: BaseService
    name: str
    adapter: str | None = None

    @property
    def fingerprint(self) -> str:
        return self.service.fingerprint(self.adapter)


def choices(registry: Registry) -> Iterator[Choice]:
    for entry in registry.entries:
        yield Choice(entry.offer.name, entry)
        yield from (Choice(name, entry, name) for name in entry.adapters)


def choose(registry: Registry, name: object, task: Task | None = None) -> Choice:
    """Returns the model that a request names, or without a name the first that does `task`.

    A server's only model answers to any name.
    """
    offered = list(choices(registry))
    if len(offered) == 1 and not registry.has_several:
        return offered[0]
    if offered and name in (None, ""):
        fitting = (each for each in offered if each.entry.task == (task or "generate"))
        return next(fitting, offered[0])
    if isinstance(name, str):
        for matching in _matches(offered, name):
            if len(matching) == 1:
                return matching[0]
    names = ", ".join(each.name for each in offered)[:_LISTED_CHARS]
    remedy = f"These are served: {names}." if names else "Run `firstword pull MODEL` to add one."
    raise UnknownModelError(
        f"The model {name!r:.120} was not found. {remedy}", "model", "model_not_found"
    )


def _matches(offered: list[Choice], name: str) -> Iterator[list[Choice]]:
    """Yields the choices that match, by ever looser rules."""
    wanted, bases = _folded(name), [each for each in offered if not each.adapter]
    yield [each for each in offered if each.name == name]
    yield [each for each in offered if _folded(each.name) == wanted]
    yield [each for each in bases if _folded(each.entry.offer.model) == wanted]
    yield [each for each in bases if _folded(each.name).rpartition(":")[0] == wanted]
    yield [each for each in bases if _folded(each.name).rpartition("/")[2] == wanted]


def _folded(name: str) -> str:
    """Drops what Ollama's clients vary in a name: its case, its tag, and the hub's host."""
    return name.casefold().removesuffix(":latest").removeprefix("hf.co/")
