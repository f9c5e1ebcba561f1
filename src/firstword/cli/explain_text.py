"""The report of `firstword explain`, for a terminal."""

import base64
import json
import shutil
import sys
import textwrap
from typing import Any

from firstword.cli.terminal import print_table, printable
from firstword.hardware import format_bytes

Json = dict[str, Any]
_SHADES = "·░▒▓█"
_SHOWN = 6  # of a vector's numbers


def print_report(report: Json) -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    parts = [
        _time,
        _tokens,
        _embeddings,
        *([_head, _heat] if report["head"] else []),
        _blocks,
        _draws,
    ]
    for number, part in enumerate(parts, 1):
        title, _, about = str(part.__doc__).partition("\n")
        print(f"{number}. {title}\n")
        _say(" ".join(about.split()))
        part(report)
        print()


def _say(text: str) -> None:
    if text:
        width = min(100, shutil.get_terminal_size().columns)
        print(textwrap.fill(printable(text), width, break_on_hyphens=False) + "\n")


def _quoted(piece: str) -> str:
    return printable(json.dumps(piece, ensure_ascii=False))


def _numbers(values: list[float]) -> str:
    return " ".join(f"{value:6.2f}" for value in values[:_SHOWN]) + " ..."


def _bar(share: float, width: int = 20) -> str:
    return ("█" * round(share * width)).ljust(width)


def _tokens(report: Json) -> None:
    """Text becomes tokens
    Any chat template wraps the prompt, and the tokenizer cuts the text into numbered pieces."""
    pairs = zip(report["pieces"], report["prompt_token_ids"], strict=False)
    words = " ".join(f"{_quoted(piece)}={token}".replace(" ", "\0") for piece, token in pairs)
    print(textwrap.fill(words, 100, break_on_hyphens=False).replace("\0", " "))


def _embeddings(report: Json) -> None:
    """Tokens become vectors
    Each id picks a row of the embedding table. Prefill then takes all the rows through the layers
    together, so that the weights are read once for all of them."""
    rows, end = report["embeddings"], report["embedded_until"]
    pieces = report["pieces"][end - len(rows) : end]
    table = [[_quoted(piece), _numbers(row)] for piece, row in zip(pieces, rows, strict=True)]
    print_table([["token", f"first of {len(rows[0])} numbers"], *table], left=2)


def _head(report: Json) -> None:
    """One head of attention
    A token's query is compared with the key of every token so far. Softmax turns those scores into
    weights, and the output is the weighted sum of the values."""
    head, pieces = report["head"], report["pieces"]
    print(f"Layer {head['layer']}, head {head['head']}, at {_quoted(pieces[head['position']])}")
    print(f"query   {_numbers(head['query'])}\noutput  {_numbers(head['output'])}\n")
    heaviest = sorted(range(len(head["scores"])), key=lambda i: -head["softmax"][i])[:8]
    table = [["", "token", "key", "value", "score", "softmax"]]
    for i in sorted(heaviest):
        vectors = (_numbers(head[name][i][:3]) for name in ("keys", "values"))
        at, weight = head["positions"][i], head["softmax"][i]
        shares = f"{head['scores'][i]:.2f}", f"{weight:.1%} {_bar(weight, 10)}"
        table.append([str(at), _quoted(pieces[at]), *vectors, *shares])
    print_table(table, left=2)


def _heat(report: Json) -> None:
    """Where that head looks
    A row for each token, a column for each that it attends to. The empty half is the causal mask:
    no token sees a later one. --layer and --head choose another, and --html has them all."""
    heat = next(each for each in report["heat"] if each["layer"] == report["head"]["layer"])
    data, size = base64.b64decode(heat["data"]), heat["size"]
    start = report["head"]["head"] * size * (size + 1) // 2
    for row in range(min(size, 72)):
        cells = data[start + row * (row + 1) // 2 :][: row + 1]
        shades = "".join(_SHADES[min(4, (cell + 12) // 48)] for cell in cells)
        hidden = max(0, row + 1 - heat["window"]) if heat["window"] else 0
        print(f"{_quoted(report['pieces'][row])[:16]:>16} {' ' * hidden}{shades[hidden:]}")


def _blocks(report: Json) -> None:
    """The KV cache fills
    Keys and values are kept in blocks, so that each later step computes one token only."""
    size, prompt = report["kv"]["block_tokens"], len(report["prompt_token_ids"])
    for name, index in (("After prefill", 0), ("At the end", len(report["draws"]) - 1)):
        cells = ("█" * prompt + "▒" * index).ljust(
            size * len(report["draws"][index]["blocks"]), "·"
        )
        blocks = [f"[{cells[i : i + size]}]" for i in range(0, len(cells), size)]
        used = format_bytes((prompt + index) * report["kv"]["bytes_per_token"])
        print(f"{name}: {prompt + index} tokens, {used}\n{textwrap.fill(' '.join(blocks), 100)}")
    cache = report["cache"]
    print(
        f"\n{cache['tokens_computed']:,} tokens were computed. Without the cache it would be "
        f"{cache['tokens_without_cache']:,}: {cache['seconds_saved']:.2f} s more."
    )


def _draws(report: Json) -> None:
    """Each token is drawn
    The likeliest candidates, with their probabilities before and after temperature and the filters.
    The chosen one has a star."""
    print(", ".join(f"{k} {v}" for k, v in (report["sampling"] | {"seed": report["seed"]}).items()))
    table = []
    for draw in report["draws"]:
        shown = [c for i, c in enumerate(draw["candidates"]) if i < 3 or c["id"] == draw["chosen"]]
        cells = [
            f"{' *'[c['id'] == draw['chosen']]}{_quoted(c['piece'])} "
            f"{c['before']:.0%} > {c['after']:.0%}"
            for c in shown
        ]
        table.append((cells + [""] * 4)[:4])
    print_table(table, left=4)
    print(f"\n{report['why_it_stopped']} The answer:\n\n{printable(report['text'])}")


def _time(report: Json) -> None:
    """Where the time went, and what would help"""
    _say(report["summary"])
    for advice in report["advice"]:
        _say(advice)
    total, table = sum(phase["seconds"] for phase in report["phases"]), []
    for phase in report["phases"]:
        about = ""
        if "bound" in phase:
            share = phase["least_seconds"] / phase["seconds"]
            about = f"{phase['tokens']} tokens, at {share:.0%} of the {phase['bound']} limit"
        table.append(
            [
                phase["name"],
                f"{phase['seconds'] * 1000:8.1f} ms",
                _bar(phase["seconds"] / total),
                about,
            ]
        )
        for name, seconds in phase.get("operations", [])[:6]:
            table.append(
                [f"  {name}", f"{seconds * 1000:8.1f} ms", "", f"{seconds / phase['seconds']:.0%}"]
            )
    print_table(table, left=4)
    print("\nA limit is what the device's bandwidth and arithmetic allow.")
