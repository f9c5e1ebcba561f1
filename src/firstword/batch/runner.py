"""Runs a file of prompts."""

import queue
from array import array
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from firstword.batch.requests import Record, RowReader, RowRequest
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


class _Waiting(NamedTuple):
    """A row that needs an answer, behind the fields by which such rows are sorted."""

    first_image: bytes
    tokens: bytes
    line: int
    row: Row


class BatchRun:
    """One run of a batch. It locks the output until `run` has finished or `results` is closed."""

    def __init__(self, service: Service, output: Path, reader: RowReader) -> None:
        self._service = service
        self.already_done = 0  # rows that an earlier run has answered
        self._reader = replace(reader, has_adapters=bool(service.adapters.digests))
        # Only settings that differ from the default count, so that a new field changes nothing.
        given = {f.name: getattr(reader.params, f.name) for f in fields(reader.params)}
        changed = {k: v for k, v in given.items() if v != getattr(SamplingParams(), k)}
        template = service.prompts.template
        settings = [
            service.options.max_context,
            service.options.backend,
            template and template.text,
            service.defaults.sampling,
            changed,
            reader.system,
            *filter(None, [service.options.reasoning_effort]),
        ]
        if reader.template is not None:
            settings.append({"template": reader.template, "raw": reader.raw})
        if reader.images or service.options.image_tokens:
            settings.append({"images": reader.images, "tokens": service.options.image_tokens})
        if default := service.adapters.default:  # its name is a path, which may be spelled anew
            settings.append({"adapter": service.adapters.digest(default)})
        if named := {k: v for k, v in service.adapters.digests.items() if k != default}:
            settings.append({"adapters": named})

        def digests(fingerprint: Fingerprint) -> tuple[str, str]:
            return digest([str(fingerprint), *settings]), digest([fingerprint.partial, *settings])

        own = service.setup.fingerprint
        self.results = ResultsFile(output, *digests(own), rounded=digests(replace(own, layouts="")))

    def run(self, rows: Iterable[Row], advance: Callable[[], None]) -> None:
        """Answers the rows that the output lacks, and calls `advance` once for every row."""
        order: list[tuple[int, object]] = []
        stack: list[_Waiting] = []
        for row in rows:
            order.append((row.line, row.id))
            try:
                if row.problem or not self.results.has(row):
                    request = self._prepare(row)[0]
                    image = request.images[0].digest if request.images else b""
                    stack.append(
                        _Waiting(image, array("i", request.tokens).tobytes(), row.line, row)
                    )
                    continue
                self.already_done += 1
            except RequestError as error:
                self._add_error(row, error)
            advance()
        # Sorted prompts share their longest prefixes with their neighbours.
        stack.sort(reverse=True)
        self._answer(stack, advance)
        self.results.finish(order)

    def _prepare(self, row: Row) -> tuple[Request, RowRequest]:
        if row.problem:
            raise RequestError(row.problem)
        if row.is_openai:
            from firstword.batch.openai_format import read_request  # it needs the slow FastAPI

            asked = read_request(row, self._reader, self._service)
        else:
            asked = self._reader.read(row)
        return self._service.prepare([asked.prompt], asked.params)[0], asked

    def _carried(self, row: Row) -> Record:
        return {} if row.is_openai else self._reader.carried(row)

    def _add_error(self, row: Row, error: Exception) -> None:
        self.results.add_error(row, error, self._carried(row))

    def _answer(self, stack: list[_Waiting], advance: Callable[[], None]) -> None:
        """Keeps a few rows open at a time, taking them from the end of `stack`."""
        done: queue.SimpleQueue[Row] = queue.SimpleQueue()
        open_rows: dict[int, tuple[Submission, RowRequest]] = {}
        while stack or open_rows:
            while stack and len(open_rows) < _OPEN_SHARE * self._service.setup.step_rows:
                row = stack.pop().row
                try:
                    request, asked = self._prepare(row)
                except RequestError as error:  # an image's file has changed since it was checked
                    self._add_error(row, error)
                    advance()
                    continue
                submission = self._service.submit([request], on_done=partial(done.put, row))
                open_rows[row.line] = submission, asked
            if not open_rows:
                return
            row = done.get()
            if row.line not in open_rows:  # more than one choice failed
                continue
            submission, asked = open_rows.pop(row.line)
            try:
                record = asked.record(sorted(submission, key=lambda piece: piece.choice))
            except UnavailableError:
                raise
            except Exception as error:
                self._add_error(row, error)
            else:
                self.results.add_answer(row, self._carried(row) | record)
            advance()
