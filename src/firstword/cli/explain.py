"""`firstword explain`: one request, followed from text to tokens and back."""

import json
from pathlib import Path
from typing import Annotated

import typer

from firstword.cli import options as flags
from firstword.cli.terminal import notice
from firstword.errors import FirstwordError
from firstword.request import SamplingParams


@flags.with_engine_options
def explain(
    model: flags.Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT")],
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write it as a page.")
    ] = None,
    layer: Annotated[int | None, typer.Option(min=0, help="Of the head to follow.")] = None,
    head: Annotated[int | None, typer.Option(min=0, help="The head to follow.")] = None,
    raw: flags.Raw = False,
    system: flags.System = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Default: 16 if raw, else 64.")
    ] = None,
    temperature: flags.Temperature = None,
    top_p: flags.TopP = None,
    top_k: flags.TopK = None,
    min_p: flags.MinP = None,
    seed: flags.Seed = None,
    stop: flags.Stop = None,
    as_json: flags.AsJson = False,
    **options: object,
) -> None:
    """Follow PROMPT through MODEL: tokens, attention, KV cache, sampling and time."""
    params = SamplingParams(
        max_tokens=max_tokens or (16 if raw else 64),
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        seed=seed,
        stop=stop or (),
    )
    chat = [*flags.opening_messages(system, raw), {"role": "user", "content": prompt}]

    from firstword.cli.explain_text import print_report
    from firstword.insight.explain import as_page, make_report
    from firstword.insight.limits import probe_device
    from firstword.insight.recording import Recorder

    recorder = Recorder(model, options)
    service = recorder.service
    try:
        plain = raw or (system is None and service.prompts.template is None)
        recorder.run(prompt if plain else chat, params)
    finally:
        service.close()
    limits = probe_device(service.options, service.setup.threads, service.setup.step).limits
    report = make_report(recorder, limits, layer, head)
    if as_json:
        print(json.dumps(report))
    else:
        print_report(report)
    if html:
        try:
            html.write_text(as_page(report), encoding="utf-8")
        except OSError as cause:
            raise FirstwordError(f"Cannot write {html}: {cause.strerror}.") from None
        notice(f"Wrote {html}")
