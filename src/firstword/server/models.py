"""Gives a request the model that it names, and keeps that loaded until the request ends."""

import asyncio

from fastapi import Request

from firstword.errors import EngineError, FirstwordError
from firstword.server.delivery import while_connected
from firstword.server.state import state_of, visit_of
from firstword.service.choosing import Choice, Served, choose
from firstword.service.offers import ModelFacts, Task
from firstword.service.opening import generating
from firstword.service.registry import Entry


def choice_of(request: Request, task: Task | None = None) -> Choice:
    """Finds the model that the body, or else the query string, names. It does not load it."""
    visit = visit_of(request)
    name = request.query_params.get("model") if visit.model_name is None else visit.model_name
    choice = choose(state_of(request).ready(), name, task)
    visit.line.model = choice.name
    return choice


async def model_of(request: Request, task: Task | None = None) -> Served:
    """Waits for the model to load, if need be. The request's body must have been read."""
    state, visit = state_of(request), visit_of(request)
    if visit.served is None:
        name, entry, adapter = choice_of(request, task)
        if adapter in entry.adapter_problems:
            raise EngineError(f"{name} failed to load. {entry.adapter_problems[adapter]}")
        visit.lease = lease = state.registry.acquire(entry, state.options.max_queue)
        if not lease.service.done():
            await while_connected(request.receive, asyncio.wrap_future(lease.service))
        visit.served = Served(lease.service.result(), name, adapter)
    if task == "generate":
        generating(visit.served.service)
    return visit.served


async def facts_of(entry: Entry) -> ModelFacts | None:
    """Returns what a model's files say about it, or None if they cannot be read."""
    try:
        return await asyncio.to_thread(lambda: entry.facts)
    except FirstwordError:
        return None
