"""`firstword run --input FILE --output FILE`."""

import os
from collections.abc import Mapping
from pathlib import Path

from firstword.batch.rows import read_rows
from firstword.batch.runner import BatchRun
from firstword.cli.terminal import notice
from firstword.errors import FirstwordError
from firstword.files import read_text
from firstword.progress import progress
from firstword.request import SamplingParams
from firstword.service.service import Service


def run_batch(
    model: str,
    options: Mapping[str, object],
    files: tuple[Path, Path],
    params: SamplingParams,
    system: str | None,
) -> None:
    source, output = files
    rows = list(read_rows(read_text(source, FirstwordError)))
    if os.path.exists(output) and not os.path.isfile(output):
        raise FirstwordError(f"--output must be a regular file, which {output} is not.")
    service = Service(model, options)
    try:
        batch = BatchRun(service, output, params, system)
        done = sum(not row.problem and batch.results.has(row) for row in rows)
        with progress("Answering", len(rows)) as advance:
            batch.run(rows, advance)
    except OSError as cause:
        raise FirstwordError(f"Cannot write {output}: {cause.strerror}.") from None
    finally:
        service.close()
    failed = len(batch.results.errors)
    notice(f"{output}: {len(rows) - done - failed} answered, {done} already done, {failed} failed.")
