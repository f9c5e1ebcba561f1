"""SmolVLM-256M on a picture of 13 tiles, beside llama-server and transformers.

The folder of GGUF files needs SmolVLM/SmolVLM-256M-Q8_0.gguf, and its mmproj file in Q8_0.
"""

import itertools
import json
import statistics
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from firstword.insight.client import Client
from harness import FIRSTWORD, THREADS, print_header, print_row, read_arguments, server

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import vision

TARGET_MS = 200
QUESTION = "What does it say?"
_numbers = itertools.count(100)
_prompt_tokens: dict[str, int] = {}


def new_picture() -> Any:
    """No server has seen it yet."""
    return vision.draw(f"TOTAL {next(_numbers)}", (1200, 900))


def chat_about(picture: Any, question: str = QUESTION) -> list[dict[str, Any]]:
    image = {"type": "image_url", "image_url": {"url": vision.data_url(picture)}}
    return [{"role": "user", "content": [image, {"type": "text", "text": question}]}]


def first_token_s(url: str, messages: list[dict[str, Any]]) -> float:
    body = json.dumps({"messages": messages, "max_tokens": 1, "temperature": 0}).encode()
    opener, began = (
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
        time.perf_counter(),
    )
    with opener.open(f"{url}/v1/chat/completions", body) as response:
        _prompt_tokens.setdefault(url, json.load(response)["usage"]["prompt_tokens"])
    return time.perf_counter() - began


def transformers_s(model: Any, processor: Any) -> float:
    chat, began = [vision.user(new_picture(), QUESTION)], time.perf_counter()
    settings = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(chat, tokenize=True, **settings)
    model.generate(**inputs, max_new_tokens=1, do_sample=False)
    _prompt_tokens["transformers"] = inputs["input_ids"].shape[1]
    return time.perf_counter() - began


def later_questions(url: str) -> tuple[float, float]:
    """How many times sooner the next turn starts, and a new chat about the same picture."""
    first = chat_about(picture := new_picture())
    turns = [{"role": "assistant", "content": "A total."}, {"role": "user", "content": "How much?"}]
    chats = first, first + turns, chat_about(picture, "Which colours does it have?")
    first_s, *later_s = (first_token_s(url, chat) for chat in chats)
    return first_s / later_s[0], first_s / later_s[1]


def longest_gap_s(url: str) -> float:
    """That of a text stream, while a picture is read."""
    counting = ", ".join(map(str, range(1, 12))) + ","  # every token of its answer is a chunk
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(Client(url).complete, "any", counting, 600)
        time.sleep(0.5)
        first_token_s(url, chat_about(new_picture()))
        answered_at, times = time.perf_counter(), running.result().text_at
    if times[-1] < answered_at:
        raise SystemExit("The stream ended before the picture was read.")
    return max(b - a for a, b in itertools.pairwise(times))


def main() -> None:
    import torch
    import transformers

    setting = read_arguments(__doc__)
    torch.set_num_threads(THREADS)
    path = setting.ggufs / "SmolVLM" / "SmolVLM-256M-Q8_0.gguf"
    peer = setting.peer(
        "llama-server", str(path), "--mmproj", path.with_name(f"mmproj-{path.name}")
    )
    own = [*FIRSTWORD, "serve", path, "--draft", "off", "--tpot-target", TARGET_MS]
    print_header("Work", "Result", "Target")
    with server(own) as ours, server(peer) as theirs:
        first_token_s(ours, chat_about(new_picture()))  # it loads the tower
        if setting.wants("first"):
            processor = transformers.AutoProcessor.from_pretrained(vision.SMOLVLM)
            own_s, *peers_s = setting.medians(
                lambda: first_token_s(ours, chat_about(new_picture())),
                lambda: first_token_s(theirs, chat_about(new_picture())),
                partial(transformers_s, vision.their_model(vision.SMOLVLM), processor),
            )
            names = {"firstword": ours, "llama-server": theirs, "transformers": "transformers"}
            for (name, key), seconds in zip(names.items(), (own_s, *peers_s), strict=True):
                print_row(f"{name}: {_prompt_tokens[key]} prompt tokens", f"{seconds:.1f} s", "")
            print_row("Times sooner than the faster peer", f"{min(peers_s) / own_s:.2f}", 1.5)
        if setting.wants("later"):
            rounds = [later_questions(ours) for _ in range(setting.rounds)]
            turn, chat = map(statistics.median, zip(*rounds, strict=True))
            print_row("The next turn, times sooner than the first", f"{turn:.0f}", 20)
            print_row("A new chat about the picture, times sooner", f"{chat:.0f}", 20)
        if setting.wants("stream"):
            worst = max(longest_gap_s(ours) for _ in range(setting.rounds)) * 1000 / TARGET_MS
            print_row(
                f"A stream's longest gap over --tpot-target {TARGET_MS}",
                f"{worst:.2f}",
                "under 1.5",
            )


if __name__ == "__main__":
    main()
