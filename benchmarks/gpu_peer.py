"""The peer of gpu.py: transformers in bf16, with random weights. It prints each load's seconds.

Decoding uses a static cache and torch.compile's CUDA graphs, and tokens never leave the GPU.
Prefill is not compiled, as in transformers' own `generate`.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
from transformers import AutoConfig, AutoModelForCausalLM, StaticCache

WARM_UP_STEPS = 4  # they compile the step and record its CUDA graph


def next_tokens(model, tokens, positions, cache):
    output = model(tokens, position_ids=positions, past_key_values=cache, logits_to_keep=1)
    return output.logits.argmax(dim=-1)


def median_seconds(run: Callable[[], torch.Tensor], repeats: int) -> float:
    def timed() -> float:
        began = time.perf_counter()
        run().cpu()  # this waits for the GPU
        return time.perf_counter() - began

    return statistics.median(timed() for _ in range(repeats))


@torch.no_grad()
def time_load(model, repeats: int, users: int, prompt: int, steps: int) -> float:
    tokens = torch.randint(model.config.vocab_size, (users, prompt), device=model.device)
    positions = torch.arange(prompt, device=model.device)[None]
    if not steps:

        def prefill() -> torch.Tensor:
            return model(tokens, logits_to_keep=1).logits.argmax(dim=-1)

        prefill().cpu()
        return median_seconds(prefill, repeats)

    # Attention reads all of a static cache, so it is no longer than it must be.
    length = -(-(prompt + WARM_UP_STEPS + repeats * steps) // 8) * 8
    cache = StaticCache(config=model.config, max_cache_len=length)
    tokens = next_tokens(model, tokens, positions, cache)
    position = positions[:, -1:].clone()
    step = torch.compile(next_tokens, mode="reduce-overhead", fullgraph=True, dynamic=False)

    def decode(count: int = steps) -> torch.Tensor:
        for _ in range(count):
            tokens.copy_(step(model, tokens, position.add_(1), cache))
        return tokens

    decode(WARM_UP_STEPS).cpu()
    seconds = median_seconds(decode, repeats)
    assert cache.get_seq_length() == prompt + WARM_UP_STEPS + repeats * steps
    return seconds


def main() -> None:
    order, repeats = json.loads(sys.argv[1]), int(sys.argv[2])
    with torch.device(order["device"]):
        config = AutoConfig.for_model(**order["config"])
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for load in order["loads"]:
        print(time_load(model, repeats, **load), flush=True)


if __name__ == "__main__":
    main()
