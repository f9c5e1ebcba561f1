"""A batch holds the rows that it still has to answer, and neither its input nor its results."""

import json

import pytest

from firstword import LLM, FirstwordError, SamplingParams
from firstword.batch.requests import RowReader
from firstword.batch.results import ResultsFile
from firstword.batch.rows import Row, RowFile
from firstword.batch.runner import BatchRun
from support.peak_memory import traced_bytes

TEXT = "the text " * 1000
ROWS = [Row(line, {"text": TEXT}, line) for line in range(1, 301)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_results_are_written_resumed_and_sorted_in_a_small_part_of_their_size(tmp_path, encoding):
    path = tmp_path / "out"

    def write():
        results = ResultsFile(path, "settings", "")
        for row in reversed(ROWS[100:]):
            results.add_answer(row, {"token_ids": list(range(1000, 2000))})
        results.close()

    def resume():
        results = ResultsFile(path, "settings", "")
        assert sum(map(results.has, ROWS)) == 200
        for row in ROWS[:100]:
            results.add_error(row, ValueError("No."), {"input": row.values})
        results.finish((row.line, row.id) for row in ROWS)

    _, writing_bytes = traced_bytes(write)
    path.write_text(path.read_text(), encoding)
    _, resuming_bytes = traced_bytes(resume)
    assert max(writing_bytes, resuming_bytes) < path.stat().st_size / 8
    assert [json.loads(line)["id"] for line in path.read_text().splitlines()] == list(range(1, 301))


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv", "in.tsv"])
def test_a_rerun_holds_a_small_part_of_its_input(tiny_llama, tmp_path, name):
    source, reader = tmp_path / name, RowReader(SamplingParams(max_tokens=1))
    if name == "in.jsonl":
        source.write_text((json.dumps({"prompt": "a", "note": TEXT}) + "\n") * 300)
    else:
        source.write_text("prompt\tnote\n" + f"a\t{TEXT}\n" * 300)

    def run(already_done):
        with source.open("rb") as file:
            batch = BatchRun(llm._service, tmp_path / "out", reader)
            batch.run(RowFile(file, name), lambda: None)
        assert (batch.already_done, batch.results.failed) == (already_done, 0)

    with LLM(tiny_llama) as llm:
        run(already_done=0)
        _, peak_bytes = traced_bytes(lambda: run(already_done=300))
    assert peak_bytes < source.stat().st_size / 6


@pytest.mark.parametrize("count", [1, 3])
def test_an_input_that_changes_between_its_readings_is_refused(tmp_path, count):
    (path := tmp_path / "in").write_text("{}\n" * 2)
    with path.open("rb") as file:
        rows = RowFile(file, "in")
        path.write_text("{}\n" * count)
        with pytest.raises(FirstwordError, match="in changed while it was read"):
            list(rows)


def test_results_that_were_edited_during_the_run_are_left_as_they_are(tmp_path):
    results = ResultsFile(path := tmp_path / "out", "settings", "")
    results.add_answer(ROWS[0], {"text": "a"})
    path.write_text(edited := path.read_text().replace('"a"', '"edited"'))
    with pytest.raises(FirstwordError, match="Another program changed"):
        results.finish([(1, 1)])
    assert path.read_text() == edited


def test_an_invalid_byte_far_into_a_file_is_named_by_its_place(tmp_path):
    (path := tmp_path / "in").write_bytes('{"a": "é"}\n'.encode() * 5000 + b"\xff")
    with path.open("rb") as file, pytest.raises(FirstwordError, match="UTF-8 at byte 60000"):
        RowFile(file, "in")
