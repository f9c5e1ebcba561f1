"""`firstword run`: one answer, a chat, or a file of prompts."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from firstword.cli import options as flags
from firstword.cli.attachments import (
    STDIN,
    read_attachments,
    read_images,
    read_piped,
    with_attachments,
)
from firstword.cli.chat import chat
from firstword.cli.conversation import Conversation
from firstword.cli.terminal import has_piped_input, notice
from firstword.config import EngineOptions
from firstword.errors import RequestError
from firstword.files import read_text
from firstword.request import SamplingParams
from firstword.structured.schema import read_schema


def _batch_flag(metavar: str, about: str) -> Any:
    return typer.Option(metavar=metavar, help=about, rich_help_panel=flags.BATCHES)


@flags.with_engine_options_and_lora
def run(
    model: flags.Model,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="Default: piped input, or a chat.")
    ] = None,
    file: Annotated[
        list[str] | None,
        typer.Option("--file", metavar="FILE", help="Add its text; - is stdin. May be repeated."),
    ] = None,
    image: Annotated[
        list[str] | None,
        typer.Option("--image", metavar="FILE", help="Add an image; - is stdin. May be repeated."),
    ] = None,
    raw: flags.Raw = False,
    system: flags.System = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(help="Default: 16 if raw, else no limit.", rich_help_panel=flags.SAMPLING),
    ] = None,
    temperature: flags.Temperature = None,
    top_p: flags.TopP = None,
    top_k: flags.TopK = None,
    min_p: flags.MinP = None,
    seed: flags.Seed = None,
    stop: flags.Stop = None,
    schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Answer in JSON that fits this schema.")
    ] = None,
    as_json: flags.AsJson = False,
    input: Annotated[
        Path | None, _batch_flag("FILE", "Answer each row of a JSONL, CSV or TSV file.")
    ] = None,
    output: Annotated[
        Path | None, _batch_flag("FILE", "Where its results go. A rerun resumes.")
    ] = None,
    template: Annotated[
        str | None, _batch_flag("TEXT", "Each row's message, with its columns as {column}.")
    ] = None,
    **options: object,
) -> None:
    """Stream an answer to PROMPT or to piped input, or chat if there is neither."""
    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        seed=seed,
        stop=stop or (),
        schema=read_schema(read_text(schema, RequestError), str(schema)) if schema else None,
    )
    opening, files = flags.opening_messages(system, raw), file or []
    options["lora"] = flags.read_adapters(options["lora"])
    engine = EngineOptions.resolve(options)
    adapters = list(engine.lora or ())
    if len(adapters) == 1:
        params = replace(params, adapter=adapters[0])
    if input or output or template is not None:
        if not (input and output) or prompt is not None or files:
            raise RequestError(
                "--input and --output go together, and without a PROMPT or --file. "
                "--template needs both."
            )
        if image and (template is None or raw):
            raise RequestError(
                "With --input, --image needs --template and no --raw. Name a column as in "
                "--image '{photo}'."
            )
        from firstword.cli.batch import run_batch

        return run_batch(
            model,
            options,
            (input, output),
            params,
            system=system,
            template=template,
            raw=raw,
            images=image or (),
        )
    if len(adapters) > 1:
        raise RequestError("A prompt or a chat takes one --lora. A batch's rows can name several.")
    named = [*files, *(image or ())]
    if [*named, prompt].count(STDIN) > 1:
        raise RequestError("The piped input can be read only once.")
    leaves_stdin = STDIN not in named and prompt not in (None, STDIN)
    attachments, images = read_attachments(files), read_images(image or ())
    if prompt == STDIN or (prompt is None and (STDIN in named or not sys.stdin.isatty())):
        prompt = "" if STDIN in named else read_piped("The piped prompt")
    if prompt is not None and not (prompt := with_attachments(prompt, attachments)) and not images:
        raise RequestError("The prompt is empty. Give it as an argument or pipe it in.")

    from firstword.llm import LLM

    with LLM(model, **options) as llm:
        if not raw and system is None and not llm._has_chat_template:
            notice("This model has no chat template, so it continues the prompt as it is.")
            raw = True
        if leaves_stdin and has_piped_input():
            notice("The piped input is ignored, since there is a PROMPT. --file - adds it.")
        conversation = Conversation(llm, params, raw, as_json, opening)
        if prompt is None:
            chat(conversation, attachments, images, engine.cache_folder / "history")
        else:
            conversation.answer(prompt, images)
