"""`firstword run --input FILE --output FILE`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from firstword.batch import tables
from firstword.batch.requests import RowReader
from firstword.batch.rows import RowFile, read_rows
from firstword.batch.runner import BatchRun
from firstword.cli.terminal import notice
from firstword.errors import FirstwordError
from firstword.files import read_text
from firstword.progress import progress
from firstword.request import SamplingParams
from firstword.service.opening import generating, open_for_a_program

_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers", ".parquet")


def run_batch(
    model: str,
    options: Mapping[str, object],
    files: tuple[Path, Path],
    params: SamplingParams,
    *,
    system: str | None,
    template: str | None,
    raw: bool,
    images: Sequence[str],
) -> None:
    source, output = files
    if source.suffix.lower() in _SPREADSHEETS:
        raise FirstwordError(f"{source} cannot be read. Save it as CSV, in UTF-8.")
    with ExitStack() as stack:
        rows = _open_rows(source, stack)
        reader = RowReader(params, system, template, raw, images)
        reader.check(rows)
        if os.path.exists(output) and not os.path.isfile(output):
            raise FirstwordError(f"--output must be a regular file, which {output} is not.")
        if output.suffix.lower() in tables.SUFFIXES:
            notice(f"{output} will hold JSON lines, whatever its name says.")
        opened = open_for_a_program(model, options)
        stack.callback(opened.close)
        service = generating(opened)
        if template is None:
            _tell_of_raw_rows(rows, reader, source)
        elif not (raw or images) and system is None and not service.prompts.template:
            notice("This model has no chat template, so it continues each prompt as it is.")
            reader = replace(reader, raw=True)
        try:
            batch = BatchRun(service, output, reader)
            stack.callback(batch.results.close)
            with progress("Answering", rows.count) as advance:
                batch.run(rows, advance)
        except OSError as cause:
            raise FirstwordError(f"Cannot write {output}: {cause.strerror}.") from None
    done, failed = batch.already_done, batch.results.failed
    answered = rows.count - done - failed
    notice(f"{output}: {answered} answered, {done} already done, {failed} failed.")
    if failed and failed == rows.count:
        raise FirstwordError(f"No row could be answered. {batch.results.first_error}")


def _open_rows(source: Path, stack: ExitStack) -> RowFile:
    """Opens the input. The rows are read twice, so those of a pipe are kept in memory."""
    if not os.path.isfile(source):
        return read_rows(read_text(source, FirstwordError), str(source))
    try:
        return RowFile(stack.enter_context(source.open("rb")), str(source))
    except OSError as cause:
        raise FirstwordError(f"Cannot read {source}: {cause.strerror}.") from None


def _tell_of_raw_rows(rows: RowFile, reader: RowReader, source: Path) -> None:
    expects_chat = reader.system is not None or source.suffix.lower() in tables.SUFFIXES
    if expects_chat and not reader.raw and "prompt" in rows.columns:
        lacking = "without --system or" if reader.system is not None else "without"
        notice(
            f"A row's prompt is continued as it is, {lacking} the chat template. "
            "--template '{prompt}' sends it as a user's message."
        )
