"""Lays out a command's --help as plain text: its flags in sections, and then examples."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand

_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_EXAMPLES = {
    "run": [
        f'{_MODEL} "What is gravity?"',
        'MODEL "Summarize these." --file notes.txt --file report.md',
        'MODEL --input reviews.csv --template "Rate this: {review}" --output out.jsonl',
    ],
    "serve": [_MODEL, f"chat=MODEL embed={_EMBEDDER} --lora sql=./adapter", "--config team.toml"],
    "embed": [f"{_EMBEDDER} --input texts.jsonl --output vectors.npy"],
    "bench": ["MODEL --profile", "--url http://127.0.0.1:8000 --users 1,8"],
    "eval": ["MODEL --weights q4"],
    "plan": ["llama-3.1-8b --hardware h100 --users 32"],
    "explain": ['MODEL "The capital of France is" --html page.html'],
    "pull": [_MODEL, "MODEL --weights q4"],
    "rm": [_MODEL, "REPO:Q4_K_M"],
    "cache": ["clear ./my-model"],
}


class SectionedCommand(TyperCommand):
    """Typer shows sections only in boxes, which scripts cannot read and which start slowly."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict[str, list[tuple[str, str]]](list, Arguments=[], Options=[])
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections[getattr(parameter, "rich_help_panel", None) or usual].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)
        if examples := _EXAMPLES.get(self.name or ""):
            with formatter.section("Examples"):
                formatter.write("".join(f"  firstword {self.name} {x}\n" for x in examples))
