"""Batches from the command line: their results, error rows and resumption."""

import json

import pytest

from firstword import LLM, SamplingParams
from firstword.batch.requests import RowReader
from firstword.batch.rows import read_rows
from firstword.batch.runner import BatchRun
from support.checkpoints import SMOL
from support.commands import assert_short_error, firstword
from support.logits import random_tokens

pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "the\u2028end"}]


@pytest.fixture
def run(tiny_llama, tmp_path):
    def run(rows, *flags, model=tiny_llama, encoding="utf-8"):
        lines = [r if isinstance(r, str) else json.dumps(r, ensure_ascii=False) for r in rows]
        (tmp_path / "in").write_text("\r\n".join(lines), encoding=encoding)
        return firstword("run", model, "--input", tmp_path / "in", "--output", run.output, *flags)

    run.output = tmp_path / "out"
    run.results = lambda: [json.loads(line) for line in run.output.read_text().splitlines()]
    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_rows_equal_the_library_and_bad_lines_get_error_rows(run, tiny_llama, encoding):
    rows = [
        {"id": "z", "prompt": "the", "seed": 1, "temperature": 0.5, "logprobs": 1},
        "{broken",
        "",
        {"id": 7, "messages": CHAT, "seed": 2, "n": 2, "note": "ignored"},
        {"id": "z", "prompt": "again"},
        {"id": "hot", "prompt": "the", "top_p": 3},
        {"id": "neither"},
        {"id": [1], "prompt": "a list as id"},
        {"id": "long", "prompt": [5] * 2000},
    ]
    done = run(rows, "--max-tokens=6", encoding=encoding)
    assert done.returncode == 0 and "2 answered, 0 already done, 6 failed" in done.stderr
    first, broken, second, *errors = run.results()
    with LLM(tiny_llama) as llm:
        [one] = llm.generate(
            "the", SamplingParams(seed=1, temperature=0.5, max_tokens=6, logprobs=1)
        )
        two = llm.generate(CHAT, SamplingParams(seed=2, n=2, max_tokens=6))
    assert (first["id"], first["text"], first["token_ids"]) == ("z", one.text, one.token_ids)
    assert first["logprobs"][0]["logprob"] == one.logprobs[0].logprob
    assert [choice["text"] for choice in second["choices"]] == [result.text for result in two]
    assert [row["line"] for row in (broken, *errors)] == [2, 5, 6, 7, 8, 9]
    for row, word in zip(errors, ["Line 1", "top_p", "either", "id", "2000"], strict=True):
        assert word in row["error"]


def test_rows_get_different_seeds_and_a_rerun_resumes(run):
    rows = [{"id": i, "prompt": "the", "min_tokens": 16} for i in range(100)]
    run(rows, "--seed=1")
    whole = run.results()
    assert len({tuple(row["token_ids"]) for row in whole}) == 100

    lines = run.output.read_text().splitlines(keepends=True)
    run.output.write_text("".join(lines[:40]) + lines[40][:50])  # killed in mid-line
    assert "60 answered, 40 already done" in run(rows, "--seed=1", "--threads=1").stderr
    assert run.results()[:40] == whole[:40]
    assert [row["text"] for row in run.results()] == [row["text"] for row in whole]

    rows[3]["prompt"] = "edited"
    assert "1 answered, 49 already done" in run(rows[:50], "--seed=1").stderr
    assert [row["id"] for row in run.results()] == list(range(100))


def test_other_settings_or_a_foreign_file_are_refused_and_nothing_is_lost(run):
    rows = [{"id": 1, "prompt": "the"}]
    run(rows)
    before = run.output.read_bytes()
    for done in (run(rows, "--temperature=0"), run(rows, "--weights=full"), run(rows, model=SMOL)):
        assert_short_error(done, "another model or other settings")
    assert run.output.read_bytes() == before
    for foreign in ("my notes", json.dumps(rows[0])):
        run.output.write_text(foreign)
        assert_short_error(run(rows), "no result of ours")
        assert run.output.read_text() == foreign


def test_a_row_that_now_fails_loses_its_old_answer(run):
    run([{"id": 1, "prompt": "the"}])
    run([{"id": 1, "prompt": "the", "suffix": "end"}])
    [row] = run.results()
    assert "suffix" in row["error"]


def test_rows_are_grouped_by_prefix(tiny_llama, tmp_path):
    prefixes = [random_tokens(160, seed=seed) for seed in range(4)]
    rows = [{"id": i, "prompt": [*prefixes[i % 4], i + 5], "max_tokens": 1} for i in range(40)]
    with LLM(tiny_llama, kv_memory="256tokens") as llm:  # room for one prefix
        batch = BatchRun(llm._service, tmp_path / "out", RowReader())
        batch.run(list(read_rows("\n".join(map(json.dumps, rows)))), lambda: None)
        assert llm._service.stats().totals["computed_tokens"] == 4 * 160 + 40


def test_what_results_record_stays_the_same_between_releases(smol, tmp_path):
    """If these change, users' half-finished batches no longer resume."""
    output = tmp_path / "out"

    def run():
        batch = BatchRun(smol._service, output, RowReader(SamplingParams(seed=1, max_tokens=1)))
        batch.run(list(read_rows('{"id": 1, "prompt": "Hi"}')), lambda: None)
        batch.results.close()
        return json.loads(output.read_text())

    record = run()
    assert record["resume"] == {
        "format": 1,
        "settings": "e7e66bc190c97216",
        "row": "15b2d95401480459",
    }
    # Older results have a digest of `Fingerprint.partial`, and must count as done too.
    record["resume"]["settings"] = "78a1e12caf866e11"
    output.write_text(json.dumps(record) + "\n")
    assert run() == record
