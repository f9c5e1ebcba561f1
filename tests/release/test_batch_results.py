"""A results file that the release left half finished is resumed, and its answers are kept.

The release wrote each NAME.half.jsonl until a limit on the file's size stopped it within a line,
and each NAME.whole.jsonl in one run. Never write them again: users hold files like these.
"""

import json
import shutil

import pytest

from release.models import DATA
from release.shapes import assert_contains
from support.commands import firstword

pytestmark = pytest.mark.slow

FILES = DATA / "batch"
_SAMPLING = ["--seed=3", "--max-tokens=8"]
# Each run's model and flags. Together they set every part of a file's hash of its settings.
RUNS = {
    "smol": ("smol", _SAMPLING),
    "tiny": ("llama", _SAMPLING),
    "tiny_gguf": ("Q4_K", _SAMPLING),
    "tiny_options": (
        "qwen3",
        [
            *_SAMPLING,
            *("--weights=q4", "--kv-cache=turbo4", f"--calibration={FILES / 'calibration.txt'}"),
            *("--max-context=200", "--reasoning-effort=none", "--system=Be kind."),
            *("--temperature=0.7", "--top-p=0.9", "--top-k=50", "--min-p=0.01", "--stop=END"),
        ],
    ),
}


def resume(model, output, flags):
    return firstword("run", model, "--input", FILES / "input.jsonl", "--output", output, *flags)


def answer_in(line):
    """Leaves out what differs between runs, and the hash of the settings, which may change."""
    record = json.loads(line)
    del record["resume"]["settings"]
    for answer in (record, *record.get("choices", ())):
        answer.pop("timings", None)
    if "error" in record:  # its wording is not pinned
        record["error"] = bool(record["error"])
    return record


@pytest.mark.parametrize("run", RUNS)
def test_a_half_finished_file_resumes(run, model_named, tmp_path):
    name, flags = RUNS[run]
    output = shutil.copyfile(FILES / f"{run}.half.jsonl", tmp_path / "results.jsonl")
    *lines, cut_off = output.read_bytes().split(b"\n")
    finished = [line for line in lines if "error" not in json.loads(line)]
    expected = (FILES / f"{run}.whole.jsonl").read_bytes().splitlines()
    assert cut_off and 0 < len(finished) < len(lines) < len(expected) - 1

    done = resume(model_named(name), output, flags)
    assert done.returncode == 0, done.stderr
    resumed = output.read_bytes().splitlines()
    # A row that was computed again would have other timings.
    assert set(finished) <= set(resumed)
    assert_contains(list(map(answer_in, resumed)), list(map(answer_in, expected)))

    # The file holds rows of two versions, and must resume as well.
    done = resume(model_named(name), output, flags)
    assert done.returncode == 0, done.stderr
    answers = {line for line in resumed if "error" not in json.loads(line)}
    assert answers <= set(output.read_bytes().splitlines())


@pytest.mark.parametrize(
    ("name", "flags"), [("qwen2", []), ("llama", ["--weights=full"]), ("llama", ["--top-k=3"])]
)
def test_another_model_or_setting_leaves_the_file_as_it_is(name, flags, model_named, tmp_path):
    output = shutil.copyfile(FILES / "tiny.half.jsonl", tmp_path / "results.jsonl")
    done = resume(model_named(name), output, [*_SAMPLING, *flags])
    assert done.returncode != 0 and "results.jsonl" in done.stderr
    assert "Traceback" not in done.stderr
    assert output.read_bytes() == (FILES / "tiny.half.jsonl").read_bytes()
