"""What narrowing saves on a prompt, and lookup on a recurrent model, with random weights."""

import random
from functools import partial
from pathlib import Path
from unittest import mock

from families import save_random
from firstword import LLM, SamplingParams
from firstword.devices.cpu import device
from harness import Setting, print_header, print_row, read_arguments

PROMPT_TOKENS, ANSWER_TOKENS = 512, 192
OPTIONS = {"max_context": 1024, "kv_memory": "1024tokens", "prefix_cache": False}


def folder_of(setting: Setting, name: str) -> Path:
    if not (folder := setting.ggufs / name).exists():
        save_random(name, folder)
    return folder


def compare(
    setting: Setting, name: str, target: float, off: LLM, on: LLM, params: SamplingParams
) -> None:
    """It times the prompt if the answer is one token, and otherwise the answer."""
    is_prefill, answers = params.max_tokens == 1, []
    prompt = random.Random(0).choices(range(1000, 40000), k=PROMPT_TOKENS if is_prefill else 16)

    def speed(llm: LLM) -> float:
        [result] = llm.generate([prompt], params)
        answers.append((result.token_ids, result.logprobs))
        return PROMPT_TOKENS / result.timings.prefill_s if is_prefill else 1 / result.timings.tpot_s

    with off, on:
        before, after = setting.medians(partial(speed, off), partial(speed, on))
    if any(answer != answers[0] for answer in answers):
        raise SystemExit(f"{name}: the tokens or their log-probabilities differ.")
    print_row(name, f"{before:.1f}", f"{after:.1f}", f"**{after / before:.2f}**", target)


def main() -> None:
    setting = read_arguments(__doc__)
    print_header("Tokens/s", "Off", "On", "Ratio", "Target")
    if setting.wants(name := "Narrowing, Gemma-4-E2B, prefill"):
        load = partial(LLM, folder_of(setting, "Gemma-4-E2B"), **OPTIONS)
        with mock.patch.object(device, "narrowed", lambda graph: graph):
            whole = load()
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=5)
        compare(setting, name, 2.5, whole, load(), params)
    if setting.wants(name := "Lookup, Qwen3.5-0.8B, an answer that repeats"):
        load = partial(LLM, folder_of(setting, "Qwen3.5-0.8B"), **OPTIONS)
        # The bias forces one token. Log-probabilities are those of the model's own logits.
        params = SamplingParams(
            temperature=0, max_tokens=ANSWER_TOKENS, logprobs=0, logit_bias={1000: 100}
        )
        compare(setting, name, 2, load(draft="off"), load(draft="lookup"), params)


if __name__ == "__main__":
    main()
