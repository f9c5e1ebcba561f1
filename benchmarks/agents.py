"""What an agent's conversation costs: the prefix cache through each API, and the guide of tools.

    python benchmarks/agents.py [--only cache|decode] [--rounds 5]

The server is started here. It needs the `openai` and `anthropic` clients of the `test` extra.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Iterator
from itertools import cycle, product
from typing import NamedTuple

import anthropic
import openai

from harness import FIRSTWORD, print_header, print_row, server

MODEL = "ibm-granite/granite-4.0-350m"
TURNS, SLACK_TOKENS, DECODED_TOKENS = 10, 64, 96
SYSTEM = "You keep a small company's records. Use the tools to look things up."
THINGS = ("order", "invoice", "customer", "ticket", "shipment")
SCHEMA = {
    "type": "object",
    "properties": {"id": {"type": "integer"}, "note": {"type": "string"}},
    "required": ["id"],
}
FUNCTIONS = [
    {"name": f"{verb}_{thing}", "description": f"{verb.title()} one {thing}.", "parameters": SCHEMA}
    for verb, thing in product(("get", "archive", "reopen", "print"), THINGS)
]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
REQUESTS = {
    "text": "Without any tool, write a long story about a harbour.",
    "calls": "Archive order 41, ticket 52 and invoice 63, each with the note 'no longer needed'.",
}
RESULT = json.dumps({"status": "open", "owner": "Ines", "updated": "2026-03-14"})


class Round(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    calls: int


def questions() -> Iterator[dict[str, str]]:
    for number, thing in enumerate(cycle(THINGS), 4100):
        yield {"role": "user", "content": f"What is the status of {thing} {number}?"}


def settings(salt: str) -> dict[str, object]:
    """Each API has a salt of its own, or it would find the prompts of the one before it."""
    return {"model": "any", "extra_body": {"temperature": 0, "cache_salt": salt}}


def through_chat(url: str) -> Iterator[Round]:
    client, asked = openai.OpenAI(base_url=f"{url}/v1", api_key="unused"), questions()
    history = [{"role": "system", "content": SYSTEM}, next(asked)]
    while True:
        reply = client.chat.completions.create(
            messages=history, tools=CHAT_TOOLS, max_tokens=100, **settings("chat")
        )
        message, usage = reply.choices[0].message, reply.usage
        calls = message.tool_calls or []
        results = [{"role": "tool", "tool_call_id": c.id, "content": RESULT} for c in calls]
        history += [message, *(results or [next(asked)])]
        cached = usage.prompt_tokens_details.cached_tokens
        yield Round(usage.prompt_tokens, cached, usage.completion_tokens, len(calls))


def through_responses(url: str) -> Iterator[Round]:
    client, asked = openai.OpenAI(base_url=f"{url}/v1", api_key="unused"), questions()
    history, tools = [next(asked)], [{"type": "function", **function} for function in FUNCTIONS]
    while True:
        reply = client.responses.create(
            instructions=SYSTEM,
            input=history,
            tools=tools,
            max_output_tokens=100,
            **settings("responses"),
        )
        ids = [item.call_id for item in reply.output if item.type == "function_call"]
        results = [{"type": "function_call_output", "call_id": i, "output": RESULT} for i in ids]
        history += [*reply.output, *(results or [next(asked)])]
        usage = reply.usage
        cached = usage.input_tokens_details.cached_tokens
        yield Round(usage.input_tokens, cached, usage.output_tokens, len(ids))


def through_messages(url: str) -> Iterator[Round]:
    client, asked = anthropic.Anthropic(base_url=url, api_key="unused"), questions()
    history = [next(asked)]
    tools = [
        {"name": function["name"], "description": function["description"], "input_schema": SCHEMA}
        for function in FUNCTIONS
    ]
    while True:
        # Claude Code opens its system prompt with such a line, which differs between requests.
        system = f"x-anthropic-billing-header: cch={len(history)};\n{SYSTEM}"
        reply = client.messages.create(
            system=system, messages=history, tools=tools, max_tokens=100, **settings("messages")
        )
        ids = [block.id for block in reply.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": i, "content": RESULT} for i in ids]
        history.append({"role": "assistant", "content": reply.content})
        history.append({"role": "user", "content": results} if results else next(asked))
        cached = reply.usage.cache_read_input_tokens
        yield Round(reply.usage.input_tokens + cached, cached, reply.usage.output_tokens, len(ids))


def measure_cache(url: str) -> bool:
    """A round's new tokens are those that were in neither the last prompt nor the last answer."""
    apis = {"chat": through_chat, "responses": through_responses, "messages": through_messages}
    print_header("API", "Round", "Calls", "Prompt tokens", "Computed", f"New + {SLACK_TOKENS}")
    is_met = True
    for name, conversation in apis.items():
        known_tokens = 0
        for number, each in zip(range(1, TURNS + 1), conversation(url), strict=False):
            computed = each.prompt_tokens - each.cached_tokens
            allowed = each.prompt_tokens - known_tokens + SLACK_TOKENS
            print_row(name, number, each.calls, each.prompt_tokens, computed, allowed)
            is_met &= computed <= allowed
            known_tokens = each.prompt_tokens + each.generated_tokens
    return is_met


def measure_decode(url: str, rounds: int, kind: str) -> bool:
    """The completion has the chat's prompt tokens, but no guide and no parser of calls."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
    chat = [{"role": "user", "content": REQUESTS[kind]}]
    shared = {"model": "any", "temperature": 0, "max_tokens": DECODED_TOKENS}
    extra = {"min_tokens": DECODED_TOKENS if kind == "text" else 0, "return_token_ids": True}

    def guided() -> openai.BaseModel:
        create = client.chat.completions.create
        return create(messages=chat, tools=CHAT_TOOLS, extra_body=extra, **shared)

    first = guided()  # this also compiles the grammar, and caches the prompt

    def free() -> openai.BaseModel:
        return client.completions.create(prompt=first.prompt_token_ids, extra_body=extra, **shared)

    replies = [(guided(), free()) for _ in range(rounds)]
    with_tools, without = (
        statistics.median(1 / reply.timings["tpot_s"] for reply in own)
        for own in zip(*replies, strict=True)
    )
    is_same = all(a.choices[0].token_ids == b.choices[0].token_ids for a, b in replies)
    calls = len(first.choices[0].message.tool_calls or ())
    speeds = f"{with_tools:.1f}", f"{without:.1f}", f"{with_tools / without:.3f}"
    print_row(kind, calls, first.usage.completion_tokens, *speeds, is_same)
    return with_tools > 0.95 * without


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["cache", "decode"])
    parser.add_argument("--rounds", type=int, default=5, help="of the decode measurement")
    parser.add_argument("--model", default=MODEL)
    arguments, met = parser.parse_args(), []
    with server([*FIRSTWORD, "serve", arguments.model, "--max-context=4096", "--draft=off"]) as url:
        if arguments.only != "decode":
            met.append(measure_cache(url))
        if arguments.only != "cache":
            print_header(
                "Answer", "Calls", "Tokens", "With tools", "Without", "Ratio", "Same tokens"
            )
            met += [measure_decode(url, arguments.rounds, kind) for kind in REQUESTS]
    if not all(met):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
