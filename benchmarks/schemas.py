"""Counts the real schemas that are accepted, and validates random outputs of their grammars.

    python benchmarks/schemas.py JSONSCHEMABENCH/data

The folder is from github.com/guidance-ai/jsonschemabench. No model is needed: a walk draws random
bytes from those that the grammar allows, and `jsonschema` validates the result.
"""

import argparse
import random
import re
import sys
import time
from collections import Counter
from pathlib import Path

from firstword import RequestError

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from firstword.structured.schema import read_schema
from support.walks import enforced, violation, walk


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--schemas", type=int, default=300)
    parser.add_argument("--walks", type=int, default=5, help="for each accepted schema")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    paths = random.Random(args.seed).sample(sorted(args.folder.rglob("*.json")), args.schemas)
    refusals, outcomes, broken, times_s = Counter(), Counter(), set(), []
    for path in paths:
        name, start_s = path.relative_to(args.folder), time.process_time()
        try:
            schema = read_schema(path.read_text(encoding="utf-8"), "schema")
            matcher = enforced(schema)
        except RequestError as error:
            keyword = re.search(r"`(.+?)` at #", str(error))
            refusals[keyword[1] if keyword else "no keyword"] += 1
            print(f"refused {name}: {error}")
            continue
        times_s.append(time.process_time() - start_s)
        rng = random.Random(str(name))
        for _ in range(args.walks):
            outcome, detail = try_walk(schema, matcher, rng)
            outcomes[outcome] += 1
            if detail and name not in broken:
                broken.add(name)
                print(f"{outcome} {name}: {detail:.300}")
    times_s.sort()
    print(f"\n{len(times_s)} of {len(paths)} accepted; {len(broken)} of them had a faulty walk")
    print("Refusals:", dict(refusals.most_common()))
    print("Walks:", dict(outcomes))
    median_ms, most_ms = 1000 * times_s[len(times_s) // 2], 1000 * times_s[-1]
    print(f"CPU time to prepare and compile: median {median_ms:.0f} ms, most {most_ms:.0f} ms")
    return 1 if broken else 0


def try_walk(schema, matcher, rng):
    """Returns the outcome of one walk, and a description if it shows a fault."""
    try:
        text = walk(matcher, rng)
    except RuntimeError as error:
        return "stuck", str(error)
    if text is None:
        return "too long", None
    try:
        error = violation(schema, text)
    except Exception:  # jsonschema cannot read every schema that people have written
        return "not judged", None
    if error is None:
        return "valid", None
    return "invalid", f"{error.validator} at {error.json_path!r}: {error.message}"


if __name__ == "__main__":
    sys.exit(main())
