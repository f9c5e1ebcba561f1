"""Rewrites data/logits.json and data/sampling.json with the results of the installed firstword.

Run it only after correcting a result that was wrong. Check that the diff holds no other case, and
say in the commit what was wrong. A refactoring or an optimization that changes a digest has a bug.

    cd tests && python -m release.regenerate
"""

import functools
import json
import os
import tempfile
from pathlib import Path

from firstword import LLM
from release.cases import SMOL_LOGITS, TINY_LOGITS, logits_digest, sampled, save_model
from release.models import DATA


def write(name, records):
    """Each case gets one line, so that a diff shows which cases changed."""
    lines = [f" {json.dumps(case)}: {json.dumps(record)}" for case, record in records.items()]
    (DATA / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(folder):
    os.environ["FIRSTWORD_CACHE_DIR"] = str(folder / "cache")
    model_named = functools.cache(lambda name: save_model(name, folder))
    cases = TINY_LOGITS + SMOL_LOGITS
    write("logits.json", {case: logits_digest(case, model_named) for case in cases})
    answers = {}
    for size, model in (("tiny", "llama"), ("smol", "smol")):
        with LLM(model_named(model), draft="off") as llm:
            answers |= {f"{size}, {name}": each for name, each in sampled(llm, size).items()}
    write("sampling.json", answers)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
