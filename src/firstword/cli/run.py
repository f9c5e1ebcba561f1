"""`firstword run`: one answer, or a chat."""

import contextlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from firstword.cli import options as flags
from firstword.cli.prefill_bar import showing_prefill
from firstword.cli.terminal import has_piped_input, notice, write_reasoning, write_text
from firstword.errors import RequestError
from firstword.files import decode_text, read_text
from firstword.request import Result, SamplingParams, result_fields
from firstword.structured.schema import read_schema

if TYPE_CHECKING:
    from firstword.llm import LLM


@flags.with_engine_options
def run(
    model: flags.Model,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="Default: piped input, or a chat.")
    ] = None,
    raw: flags.Raw = False,
    system: flags.System = None,
    max_tokens: Annotated[
        int | None, typer.Option(help="Default: 16 if raw, else no limit.")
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
        Path | None, typer.Option(metavar="FILE", help="Answer each row of a JSONL file.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where its results go. A rerun resumes.")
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
    opening = flags.opening_messages(system, raw)
    if input or output:
        if not (input and output) or prompt is not None:
            raise RequestError("--input and --output go together, and without a PROMPT.")
        from firstword.cli.batch import run_batch

        return run_batch(model, options, (input, output), params, system)
    given = prompt not in (None, "-")
    if prompt == "-" or (prompt is None and not sys.stdin.isatty()):
        prompt = decode_text(sys.stdin.buffer.read(), "The piped prompt", RequestError)
    if prompt == "":
        raise RequestError("The prompt is empty. Give it as an argument or pipe it in.")

    from firstword.llm import LLM

    with LLM(model, **options) as llm:
        if not raw and system is None and not llm._has_chat_template:
            notice("This model has no chat template, so it continues the prompt as it is.")
            raw = True
        if given and has_piped_input():
            notice(
                "The piped input is ignored, since there is a PROMPT. Put both in one or the other."
            )
        conversation = _Conversation(llm, params, raw, as_json, opening)
        if prompt is None:
            conversation.chat()
        else:
            conversation.answer(prompt)


@dataclass
class _Conversation:
    """Streams answers to the terminal, and keeps the messages so far for the next turn."""

    llm: "LLM"
    params: SamplingParams
    raw: bool
    as_json: bool
    history: list[dict[str, str]]

    def answer(self, text: str) -> None:
        turn = {"role": "user", "content": text}
        pieces = self.llm._stream_with_progress(
            text if self.raw else [*self.history, turn], self.params
        )
        reply, thinking = "", False
        try:
            for piece in showing_prefill(pieces):
                reply += piece
                if not self.as_json:
                    if piece.reasoning:
                        write_reasoning(piece.reasoning)
                        thinking = True
                    if thinking and (piece.text or piece.result):
                        write_reasoning("\n\n")  # A blank line parts it from the answer.
                        thinking = False
                    write_text(piece)
                if piece.result:
                    self._report(piece.result)
        finally:
            pieces.close()
            if reply:  # An interrupted answer stays in the chat, as far as it got.
                self.history += [turn, {"role": "assistant", "content": reply}]

    def chat(self) -> None:
        if sys.stdout.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401 (importing it gives input() line editing)
        notice("Ctrl-C stops an answer, /clear forgets the chat, and Ctrl-D or /exit leaves.")
        opening = list(self.history)
        while True:
            try:
                line = _read_user_line()
                if line.strip() == "/exit":
                    return
                if line.strip() == "/clear":
                    self.history = list(opening)
                elif line.strip():
                    self.answer(line)
            except KeyboardInterrupt:
                notice("")
            except EOFError:
                notice("")
                return
            except RequestError as error:
                notice(f"{error} /clear starts afresh.")

    def _report(self, result: Result) -> None:
        write_text(json.dumps(result_fields(result)) + "\n" if self.as_json else "\n")
        timings = result.timings
        speed = f" at {1 / timings.tpot_s:.1f} tokens/s" if timings.tpot_s else ""
        cut = ", cut at the token limit" if result.finish_reason == "length" else ""
        notice(
            f"[{len(result.prompt_token_ids)} prompt tokens, TTFT {timings.ttft_s:.2f} s; "
            f"{len(result.token_ids)} tokens{speed}{cut}]"
        )


def _read_user_line() -> str:
    if sys.stdout.isatty():
        return input(">>> ")
    print(">>> ", end="", file=sys.stderr, flush=True)
    return input()
