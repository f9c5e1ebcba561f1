"""This checkout's speed beside that of an earlier release, through the public library alone.

Each side runs in a process of its own that keeps its model open. They take turns on short pieces of
work, in alternating order, so that a drift in the machine's speed reaches both alike.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from harness import hub_id, print_header, print_row

# It answers each line of stdin with the tokens a second, and the tokens themselves.
SERVER_SCRIPT = """
import json, random, sys, time
from firstword import LLM, SamplingParams
with LLM(sys.argv[1], **json.loads(sys.argv[2])) as llm:
    for line in sys.stdin:
        seed, users, prompt_tokens, settings = json.loads(line)
        ids = random.Random(seed).choices(range(1000, 40000), k=users * prompt_tokens)
        prompts = [ids[user::users] for user in range(users)]
        began = time.perf_counter()
        results = llm.generate(prompts, SamplingParams(seed=seed, **settings))
        seconds = time.perf_counter() - began
        answers = [result.token_ids for result in results]
        computed = len(ids) + sum(map(len, answers)) - users
        print(json.dumps([computed / seconds, answers]), flush=True)
"""
_PERSON = {"name": {"type": "string", "maxLength": 12}, "age": {"type": "integer"}}
_PEOPLE = {
    "type": "array",
    "items": {"type": "object", "properties": _PERSON, "required": list(_PERSON)},
    "minItems": 20,
}


@dataclass(frozen=True)
class Work:
    name: str
    users: int
    prompt_tokens: int
    settings: dict[str, Any]


def decode(name: str, users: int, tokens: int, **settings: object) -> Work:
    return Work(name, users, 1, {"max_tokens": tokens, "ignore_eos": True, **settings})


PREFILL = Work("prefill of 256 tokens", 1, 256, {"max_tokens": 1})
DECODE = decode("decode", 1, 24, temperature=0)
CROWD = decode("32 users with top-p", 32, 6, temperature=1, top_p=0.9)
SCHEMA = Work("decode under a schema", 1, 1, {"max_tokens": 48, "schema": _PEOPLE})


@dataclass(frozen=True)
class Setup:
    name: str
    size: str
    works: list[Work]
    options: dict[str, object] = field(default_factory=dict)


SETUPS = [
    Setup("135M `q8`", "135M", [PREFILL, DECODE, CROWD], {"draft": "off"}),
    Setup("360M `q8`", "360M", [PREFILL, DECODE, CROWD], {"draft": "off"}),
    Setup("360M `q4`", "360M", [PREFILL, DECODE], {"draft": "off", "weights": "q4"}),
    Setup("360M `q8` with lookup", "360M", [SCHEMA]),
    Setup("360M `q8`, pipeline of 2", "360M", [CROWD], {"draft": "off", "pipeline_parallel": 2}),
    Setup("360M `q8`, tensor of 2", "360M", [DECODE], {"draft": "off", "tensor_parallel": 2}),
]


@contextmanager
def library(python: str, setup: Setup, cache: str) -> Iterator[subprocess.Popen[str]]:
    options = json.dumps(setup.options | {"cache_dir": cache, "kv_memory": "4096tokens"})
    environment = dict(os.environ)
    if python != sys.executable:
        environment.pop("PYTHONPATH", None)
    command = [python, "-P", "-c", SERVER_SCRIPT, hub_id(setup.size), options]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:
        yield process


def ask(process: subprocess.Popen[str], work: Work, seed: int) -> Any:
    assert process.stdin and process.stdout
    request = [seed, work.users, work.prompt_tokens, work.settings]
    print(json.dumps(request), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def compare(sides: list[subprocess.Popen[str]], name: str, work: Work, rounds: int) -> None:
    speeds = []
    for seed in range(rounds + 2):  # the first two rounds touch the memory, and are left out
        replies = {side: ask(side, work, seed) for side in sides[:: 1 if seed % 2 else -1]}
        (ours, our_tokens), (theirs, their_tokens) = (replies[side] for side in sides)
        if our_tokens != their_tokens:
            sys.exit(f"{name}: the two releases gave different tokens.")
        speeds.append((ours, theirs))
    low, ratio, high = statistics.quantiles((ours / theirs for ours, theirs in speeds[2:]), n=4)
    medians = (f"{statistics.median(own):.1f}" for own in zip(*speeds[2:], strict=True))
    print_row(name, *medians, f"**{ratio:.3f}**", f"{low:.2f} to {high:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="a Python in which the earlier release is installed")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--only", default="", help="run only setups whose name has this text")
    arguments = parser.parse_args()
    print_header("Work", "Tokens/s now", "Tokens/s before", "Median ratio", "Quartiles")
    with tempfile.TemporaryDirectory() as cache:
        for setup in (setup for setup in SETUPS if arguments.only in setup.name):
            with (
                library(sys.executable, setup, f"{cache}/now") as ours,
                library(arguments.python, setup, f"{cache}/before") as theirs,
            ):
                for work in setup.works:
                    compare([ours, theirs], f"{setup.name}: {work.name}", work, arguments.rounds)


if __name__ == "__main__":
    main()
