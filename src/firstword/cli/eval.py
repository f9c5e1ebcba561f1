"""`firstword eval`: what quantization costs."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from firstword.cli.options import AsJson, Model, with_engine_options
from firstword.cli.terminal import notice, print_table
from firstword.config import EngineOptions, KVMemory
from firstword.errors import FirstwordError
from firstword.files import read_text


@with_engine_options
def evaluate(
    model: Model,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: a short built-in text.")
    ] = None,
    window: Annotated[int, typer.Option(min=4, help="Tokens of context.")] = 512,
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The original, if MODEL is a GGUF file.")
    ] = None,
    as_json: AsJson = False,
    **options: object,
) -> None:
    """Compare MODEL, with the given --weights and --kv-cache, to its full weights and f16 KV."""
    from firstword.insight import quality
    from firstword.service.model import open_model

    settings = EngineOptions.resolve(options)
    settings = replace(settings, max_context=window, kv_memory=KVMemory(window, in_tokens=True))
    content = read_text(text or quality.DEFAULT_TEXT, FirstwordError)
    tested = open_model(model, settings)
    full = replace(settings, weights="full", kv_cache="f16", calibration=None)
    original = open_model(reference or model, replace(full, revision="main") if reference else full)
    found = quality.compare(tested, original, quality.cut_windows(tested, content, window))
    if found.reference_bits_per_weight < 15:
        notice("The reference is itself quantized. Give the original with --reference.")
    if as_json:
        formats = {"weights": tested.setup.weight_format, "kv_cache": settings.kv_cache}
        print(json.dumps({"model": model, **formats, "window": window, **asdict(found)}))
        return
    print_table(
        [
            ["", f"{tested.setup.weight_format}, {settings.kv_cache} KV", "reference"],
            ["KL divergence, mean", f"{found.kl_divergence:.5f}", ""],
            ["KL divergence, p99", f"{found.kl_divergence_p99:.5f}", ""],
            ["Top-1 agreement", f"{found.top1_agreement:.1%}", ""],
            ["Perplexity", f"{found.perplexity:.3f}", f"{found.reference_perplexity:.3f}"],
            [
                "Bits a weight",
                f"{found.bits_per_weight:.2f}",
                f"{found.reference_bits_per_weight:.2f}",
            ],
            [
                "KV bytes a token",
                f"{found.kv_bytes_per_token:,}",
                f"{found.reference_kv_bytes_per_token:,}",
            ],
            ["Tokens scored", f"{found.tokens_scored:,}", ""],
        ]
    )
