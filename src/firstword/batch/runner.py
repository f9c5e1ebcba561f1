"""Runs a file of prompts."""

import queue
from array import array
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

from firstword.batch.results import ResultsFile
from firstword.batch.rows import Row, digest
from firstword.errors import RequestError, UnavailableError
from firstword.request import SamplingParams
from firstword.service.preparation import Request
from firstword.service.service import Service
from firstword.service.submission import Submission
from firstword.worker.fingerprint import Fingerprint

# The rows of the file that are open at once, as a share of a step's rows. This is enough to keep
# the device busy, and few enough that answers finish as the run goes.
_OPEN_SHARE = 0.25


class BatchRun:
    def __init__(
        self, service: Service, output: Path, params: SamplingParams, system: str | None
    ) -> None:
        self._service, self._params, self._system = service, params, system
        # Only settings that differ from the default count, so that a new field changes nothing.
        given = {f.name: getattr(params, f.name) for f in fields(params)}
        changed = {k: v for k, v in given.items() if v != getattr(SamplingParams(), k)}
        template = service.prompts.template
        settings = [
            service.options.max_context,
            service.options.backend,
            template and template.text,
            service.defaults.sampling,
            changed,
            system,
            *filter(None, [service.options.reasoning_effort]),
        ]

        def digests(fingerprint: Fingerprint) -> tuple[str, str]:
            return digest([str(fingerprint), *settings]), digest([fingerprint.partial, *settings])

        own = service.setup.fingerprint
        self.results = ResultsFile(output, *digests(own), rounded=digests(replace(own, layouts="")))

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
        """Keeps a few rows open at a time, taking them from the end of `stack`."""
        done: queue.SimpleQueue[Row] = queue.SimpleQueue()
        open_rows: dict[int, Submission] = {}
        while stack or open_rows:
            while stack and len(open_rows) < _OPEN_SHARE * self._service.setup.step_rows:
                row = stack.pop()
                open_rows[row.line] = self._service.submit(
                    [self._prepare(row)], on_done=partial(done.put, row)
                )
            row = done.get()
            if not (submission := open_rows.pop(row.line, None)):  # more than one choice failed
                continue
            try:
                results = submission.results()
            except UnavailableError:
                raise
            except Exception as error:
                self.results.add_error(row, str(error))
            else:
                self.results.add_answer(row, results)
            advance()
