"""Runs a file of prompts."""

import queue
from array import array
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path

from firstword.batch.results import ResultsFile
from firstword.batch.rows import Row, digest
from firstword.errors import RequestError, UnavailableError
from firstword.request import Result, SamplingParams
from firstword.service.answer import Event
from firstword.service.service import Request, Service

# Enough to keep every step full, few enough that answers finish as we go.
_OPEN_ROWS = 64


class Batch:
    def __init__(
        self, service: Service, output: Path, params: SamplingParams, system: str | None
    ) -> None:
        self._service, self._params, self._system = service, params, system
        # Only what differs from the default, so that a field added later changes nothing.
        given = {f.name: getattr(params, f.name) for f in fields(params)}
        changed = {k: v for k, v in given.items() if v != getattr(SamplingParams(), k)}
        template = service.prompts.template
        settings = [
            service.setup.fingerprint,
            service.options.max_context,
            service.options.backend,
            template and template.text,
            service.defaults.sampling,
            changed,
            system,
            *filter(None, [service.options.reasoning_effort]),
        ]
        self.results = ResultsFile(output, digest(settings))

    def run(self, rows: list[Row], advance: Callable[[], None]) -> None:
        """Calls `advance` once for each row."""
        keyed = []
        for row in rows:
            try:
                if row.problem or not self.results.has(row):
                    keyed.append((array("i", self._prepare(row).tokens).tobytes(), row.line, row))
                    continue
            except RequestError as error:
                self.results.add_error(row, str(error))
            advance()
        # Sorted prompts share their longest prefixes with their neighbours.
        self._answer([row for *_, row in sorted(keyed, reverse=True)], advance)
        self.results.sort(rows)

    def _prepare(self, row: Row) -> Request:
        if row.problem:
            raise RequestError(row.problem)
        return self._service.prepare([row.prompt(self._system)], row.params(self._params))[0]

    def _answer(self, stack: list[Row], advance: Callable[[], None]) -> None:
        events: queue.SimpleQueue[tuple[Row, Event]] = queue.SimpleQueue()
        open_rows: dict[int, list[Result | None]] = {}

        def post(row: Row, event: Event) -> None:
            events.put((row, event))

        while stack or open_rows:
            while stack and len(open_rows) < _OPEN_ROWS:
                row = stack.pop()
                jobs = self._service.make_jobs([self._prepare(row)], partial(post, row), False)
                open_rows[row.line] = [None] * len(jobs)
                self._service.router.submit(jobs)
            row, event = events.get()
            if isinstance(event, UnavailableError):
                raise event
            if row.line not in open_rows:  # another of its choices failed
                continue
            if isinstance(event, Exception):
                self.results.add_error(row, str(event))
            else:
                choices = open_rows[row.line]
                choices[event.choice] = event.result
                if None in choices:
                    continue
                self.results.add_answer(row, list(filter(None, choices)))
            del open_rows[row.line]
            advance()
