"""What a schema costs its own answer, and what compiling one costs the others. 360M in q8."""

import itertools
import json
import statistics
import threading
import time
from contextlib import suppress

from firstword import LLM, RequestError, SamplingParams
from harness import Setting, hub_id, print_header, print_row, read_arguments

PERSON = {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "role": {"enum": ["author", "editor", "reader"]},
    "biography": {"type": "string"},
    "interests": {"type": "array", "items": {"type": "string"}},
}
SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": PERSON, "required": list(PERSON)},
    "minItems": 20,
}
CHAT = [
    {"role": "user", "content": f"Invent people as JSON with the keys {json.dumps([*PERSON])}."}
]
_serial = itertools.count()


def slow_schema() -> dict[str, object]:
    """Near the size limit, and never the same twice."""
    stem = next(_serial)
    fields = {
        f"f{stem}_{i}": {"type": "number", "minimum": -1.23456 * i, "maximum": 98765.4321 + i}
        for i in range(1500)
    }
    return {"type": "object", "properties": fields, "required": list(fields)}


def decode_cost(setting: Setting, llm: LLM) -> None:
    def speed(schema: object, seed: int) -> float:
        params = SamplingParams(schema=schema, seed=seed, max_tokens=96, min_tokens=96)
        return 1 / llm.chat(CHAT, params).timings.tpot_s

    pairs = [(speed(None, seed), speed(SCHEMA, seed)) for seed in range(4 * setting.rounds)]
    free, bound = map(statistics.median, zip(*pairs, strict=True))
    cost = 1 - statistics.median(b / a for a, b in pairs)
    print_row("Decode, tokens/s", f"{free:.1f}", f"{bound:.1f}", f"**{cost:.1%}** slower", "5%")


def compile_cost(setting: Setting, llm: LLM) -> None:
    compile_s = []

    def compile_one(schema: object) -> None:
        began = time.perf_counter()
        with suppress(RequestError):
            llm._service.prepare("JSON:", SamplingParams(schema=schema))
        compile_s.append(time.perf_counter() - began)

    def gaps(compiling: bool) -> list[float]:
        other = threading.Thread(target=compile_one, args=[slow_schema()])
        times = []
        for _ in llm.stream("Once", SamplingParams(max_tokens=2000, ignore_eos=True)):
            times.append(time.perf_counter())
            if compiling and len(times) == 1:
                other.start()
            elif len(times) > 64 and not other.is_alive():
                break
        return [b - a for a, b in itertools.pairwise(times)]

    rounds = [(gaps(False), gaps(True)) for _ in range(setting.rounds)]
    for name, figure in (("mean", statistics.mean), ("longest", max)):
        quiet, busy = (statistics.median(map(figure, own)) for own in zip(*rounds, strict=True))
        print_row(
            f"Another stream's {name} gap while a schema compiles for "
            f"{statistics.median(compile_s):.1f} s, ms",
            *(f"{quiet * 1000:.1f}", f"{busy * 1000:.1f}", "", ""),
        )


def main() -> None:
    setting = read_arguments(__doc__)
    print_header("360M, `--draft off`", "Without", "With a schema", "Cost", "Limit")
    with LLM(hub_id("360M"), draft="off") as llm:
        decode_cost(setting, llm)
        compile_cost(setting, llm)


if __name__ == "__main__":
    main()
