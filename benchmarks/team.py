"""What a team's server pays for adapters, for a second busy model, and for loading on demand.

The adapters are random. One is also put through llama.cpp's converter, for which LLAMA_CPP_SOURCE
must name its source folder. It needs peft.
"""

import json
import os
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from firstword import LLM, SamplingParams
from harness import (
    FIRSTWORD,
    Setting,
    hub_id,
    output_of,
    print_header,
    print_row,
    read_arguments,
    server,
)

USERS, ADAPTERS, RANK = 8, 4, 16
PROMPT_TOKENS, OUTPUT_TOKENS = 64, 64
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(url: str, body: dict) -> dict:
    return json.load(_OPENER.open(url, json.dumps(body).encode()))


def make_adapters(setting: Setting, size: str) -> dict[str, Path]:
    """Each changes every linear layer of the blocks."""
    folders = {f"a{index}": setting.ggufs / f"{size}-lora-{index}" for index in range(ADAPTERS)}
    if not all(folder.exists() for folder in folders.values()):
        import peft
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(hub_id(size), dtype="bfloat16")
        config = peft.LoraConfig(r=RANK, target_modules="all-linear", init_lora_weights=False)
        for folder in folders.values():
            adapted = peft.get_peft_model(model, config)
            adapted.save_pretrained(folder)
            model = adapted.unload()
    return folders


def seconds_for(url: str, models: list[str]) -> float:
    """One user for each name asks at once, with a prompt that no cache has."""
    rng = np.random.default_rng()
    settings = {"max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "temperature": 0}
    bodies = [
        {"model": model, "prompt": rng.integers(100, 40000, PROMPT_TOKENS).tolist(), **settings}
        for model in models
    ]
    began = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as users:
        list(users.map(partial(post, f"{url}/v1/completions"), bodies))
    return time.perf_counter() - began


def adapters(setting: Setting, size: str) -> None:
    folders, serve = (
        make_adapters(setting, size),
        [*FIRSTWORD, "serve", hub_id(size), "--draft=off"],
    )
    flags = [f"--lora={name}={folder}" for name, folder in folders.items()]
    with server(serve) as plain, server([*serve, *flags]) as adapted:
        runs = [
            partial(seconds_for, plain, ["any"] * USERS),
            partial(seconds_for, adapted, [*folders] * (USERS // ADAPTERS)),
            partial(seconds_for, adapted, [hub_id(size)] * USERS),
        ]
        for run in runs:
            run()
        base, mixed, unused = setting.medians(*runs)
    speeds = (f"{USERS * OUTPUT_TOKENS / each:.1f}" for each in (base, mixed))
    print_row(size, *speeds, f"{base / mixed:.0%}", "85%", f"{base / unused:.0%}")


def two_models(setting: Setting) -> None:
    command = [*FIRSTWORD, "serve", f"a={hub_id('360M')}", f"b={hub_id('135M')}", "--draft=off"]
    groups = [[name] * (USERS // 2) for name in "ab"]
    with server(command) as url:
        together = partial(seconds_for, url, groups[0] + groups[1])
        together()
        apart, both = setting.medians(lambda: sum(seconds_for(url, x) for x in groups), together)

        def first_token_s() -> float:
            post(f"{url}/api/generate", {"model": "a", "keep_alive": 0})
            time.sleep(1)
            assert len(json.load(_OPENER.open(f"{url}/api/ps"))["models"]) == 1
            began, chat = time.perf_counter(), [{"role": "user", "content": "What is gravity?"}]
            post(f"{url}/v1/chat/completions", {"model": "a", "messages": chat, "max_tokens": 1})
            return time.perf_counter() - began

        [cold] = setting.medians(first_token_s)
    print_header("Several models", "Measured", "Target")
    print_row("360M and 135M together, over one after the other", f"{apart / both:.0%}", "90%")
    print_row("First token of an unloaded 360M, s", f"{cold:.2f}", "1")


def converted(setting: Setting) -> None:
    """Compares log-probabilities with the adapter as peft saved it, and as a GGUF file."""
    folder, path = make_adapters(setting, "360M")["a0"], setting.gguf("360M-lora", "f32")
    base = Path(hf_hub_download(hub_id("360M"), "config.json")).parent
    converter = Path(os.environ["LLAMA_CPP_SOURCE"], "convert_lora_to_gguf.py")
    output_of(
        [sys.executable, converter, folder, "--base", base, "--outtype=f32", "--outfile", path]
    )
    with LLM(hub_id("360M"), lora={"peft": folder, "gguf": path}) as llm:
        params = [
            SamplingParams(adapter=x, temperature=0, logprobs=5) for x in ("peft", "gguf", None)
        ]
        peft, gguf, without = (each.logprobs for each in llm.generate(["Gravity is"] * 3, params))
    print_header("An adapter after llama.cpp's converter", "Equals peft's", "Equals the base")
    print_row("360M", peft == gguf, without == gguf)


def main() -> None:
    setting = read_arguments(__doc__)
    print_header("Model", "Base, tokens/s", "4 adapters, tokens/s", "Share", "Target", "If unused")
    for size in ("360M", "1.7B"):
        if setting.wants(f"adapters {size}"):
            adapters(setting, size)
    if setting.wants("several"):
        two_models(setting)
    if setting.wants("converter"):
        converted(setting)


if __name__ == "__main__":
    main()
