"""Decode speed with drafts over that without, in q8. Each prompt is answered both ways in turn."""

import json
import urllib.request
from collections.abc import Callable, Sequence
from functools import partial

from firstword import LLM, SamplingParams
from harness import Setting, hub_id, print_header, print_row, read_arguments, server
from prompts import CHATS, EDITS, STORIES

Speed = Callable[[str], tuple[int, float]]  # tokens after the first, and their seconds


def as_chat(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


def ours(llm: LLM, params: SamplingParams, must_end: bool, prompt: str) -> tuple[int, float]:
    result = llm.chat(as_chat(prompt), params)
    if must_end and result.finish_reason != "stop":
        raise SystemExit(f"This answer did not end by itself: {result.text}")
    return len(result.token_ids) - 1, result.timings.total_s - result.timings.ttft_s


def theirs(url: str, params: SamplingParams, prompt: str) -> tuple[int, float]:
    body = {"messages": as_chat(prompt), "top_k": 0, "top_p": 1, "min_p": 0}
    body |= {key: getattr(params, key) for key in ("temperature", "seed", "max_tokens")}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        timings = json.load(response)["timings"]
    return timings["predicted_n"] - 1, timings["predicted_ms"] / 1000


def compare(
    name: str, target: object, prompts: Sequence[str], plain: Speed, drafted: Speed
) -> None:
    pairs = [(*plain(prompt), *drafted(prompt)) for prompt in prompts]
    tokens, seconds, drafted_tokens, drafted_s = map(sum, zip(*pairs, strict=True))
    before, after = tokens / seconds, drafted_tokens / drafted_s
    print_row(name, f"{before:.1f}", f"{after:.1f}", f"**{after / before:.2f}**", target)


def one_user(setting: Setting, off: LLM) -> None:
    for name, draft, prompts, temperature, max_tokens, target in (
        ("135M draft, chat, greedy", hub_id("135M"), CHATS, 0, 48, 1.5),
        ("135M draft, chat, temperature 0.7", hub_id("135M"), CHATS, 0.7, 48, 1.3),
        ("Lookup, editing and quoting", "lookup", EDITS, 0, 400, 2),
        ("Lookup, open-ended, temperature 0.7", "lookup", STORIES, 0.7, 48, 0.97),
    ):
        if setting.wants(name):
            params = SamplingParams(temperature=temperature, seed=1, max_tokens=max_tokens)
            with LLM(hub_id("1.7B"), draft=draft, kv_memory="8192tokens") as on:
                runs = (partial(ours, llm, params, prompts is EDITS) for llm in (off, on))
                compare(name, target, prompts, *runs)


def many_users(setting: Setting, off: LLM) -> None:
    def crowd(llm: LLM, seed: str) -> tuple[int, float]:
        """Prompts are cached beforehand, so that all sixteen decode together."""
        prompts = [as_chat(prompt) for prompt in (CHATS + STORIES)[int(seed) :: 2][:16]]
        llm.generate(prompts, SamplingParams(max_tokens=1))
        params = SamplingParams(temperature=0.7, seed=int(seed), max_tokens=48, ignore_eos=True)
        results = llm.generate(prompts, params)
        seconds = max(r.timings.total_s for r in results) - min(r.timings.ttft_s for r in results)
        return sum(len(result.token_ids) - 1 for result in results), seconds

    for name, draft in (("Lookup, 16 users", "lookup"), ("135M draft, 16 users", hub_id("135M"))):
        if setting.wants(name):
            with LLM(hub_id("1.7B"), draft=draft, kv_memory="8192tokens") as on:
                seeds = [str(seed % 8) for seed in range(setting.rounds)]
                compare(name, 0.97, seeds, partial(crowd, off), partial(crowd, on))


def peer(setting: Setting) -> None:
    plain = setting.peer("llama-server", setting.gguf("1.7B", "Q8_0"), "-np", 1, "-c", 2048)
    drafting = [*plain, "-md", setting.gguf("135M", "Q4_0"), "--spec-type", "draft-simple"]
    for how, temperature in (("greedy", 0), ("temperature 0.7", 0.7)):
        if setting.wants(name := f"llama.cpp, Q8_0 with the 135M Q4_0 as draft, chat, {how}"):
            params = SamplingParams(temperature=temperature, seed=1, max_tokens=48)
            with server(plain) as off, server(drafting) as on:
                compare(name, "", CHATS, *(partial(theirs, url, params) for url in (off, on)))


def main() -> None:
    setting = read_arguments(__doc__)
    print_header("1.7B model", "Drafts off, tokens/s", "Drafts on", "Ratio", "Target")
    with LLM(hub_id("1.7B"), draft="off", kv_memory="8192tokens") as off:
        one_user(setting, off)
        many_users(setting, off)
    peer(setting)


if __name__ == "__main__":
    main()
