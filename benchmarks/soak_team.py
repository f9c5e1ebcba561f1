"""The soak for a team's server: every API and kind of model, with unloading and careless clients.

Its models are tiny and random, so that each minute holds thousands of requests. Two read images, of
which one has a sliding window and one a recurrent state. Exits with 1 on any fault.
"""

import argparse
import json
import random
import re
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from soak import CHAT, MEMORY_GROWTH_BYTES, TEXT, Request, send

from harness import FIRSTWORD, server
from prompts import CHATS

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import adapters, checkpoints, encoders, vision

SEEING = {"window": "gemma3", "recurrent": "qwen3_5"}
CHATTING = ["plain", "tuned", *SEEING]
_ANSWER_KEYS = {
    "content",
    "text",
    "delta",
    "response",
    "embedding",
    "embeddings",
    "relevance_score",
}
_COUNTED = "preemptions_total", "disk_hit_tokens_total", "aborts_total"


def write_config(folder: Path) -> Path:
    plain = checkpoints.save_tiny("llama", folder / "plain")
    adapters.save_adapter(plain, folder / "tuned", spread=0.1)
    embed = encoders.save_embedder("bert", folder / "embed")
    rerank = encoders.save_reranker("bert", folder / "rerank")
    small = 'kv-memory = "1024tokens"\ndisk-cache = "64MiB"\n'
    tables = [f'[models.plain]\nmodel = "./plain"\nlora = {{ tuned = "./tuned" }}\n{small}']
    for name, family in SEEING.items():
        vision.save_tiny(family, folder / name)
        tables.append(f'[models.{name}]\nmodel = "./{name}"\n{small}')
    opening = f'cache-dir = "./cache"\n[models]\nembed = "{embed}"\nrerank = "{rerank}"\n'
    (folder / "team.toml").write_text("\n".join([opening, *tables]))
    return folder / "team.toml"


def make_request(rng: random.Random) -> Request:
    model, text, length = rng.choice(CHATTING), rng.choice(CHATS), rng.randint(1, 120)
    system, texts = " ".join(CHATS[: rng.randint(1, 3)]), rng.sample(CHATS, rng.randint(1, 8))
    sizes = [(rng.randint(8, 200), rng.randint(8, 200)) for _ in range(rng.randint(0, 2))]
    images = [vision.noise(*size) for size in sizes] if model in SEEING else []
    urls, codes = list(map(vision.data_url, images)), list(map(vision.in_base64, images))
    greedy = {"model": model, "temperature": 0}

    def user(parts: list[dict[str, Any]], kind: str = "text") -> list[dict[str, Any]]:
        return [{"role": "user", "content": [*parts, {"type": kind, "text": text}]}]

    chat = [{"role": "system", "content": system}]
    chat += user([{"type": "image_url", "image_url": {"url": url}} for url in urls])
    items = user([{"type": "input_image", "image_url": url} for url in urls], "input_text")
    turns = user([{"type": "image", "source": {"type": "base64", "data": x}} for x in codes])
    ollama = {"model": model, "options": {"seed": rng.getrandbits(30), "num_predict": length}}
    requests: list[Request] = [
        (CHAT, {"model": model, "messages": chat, "seed": 1, "max_tokens": length}),
        (TEXT, greedy | {"prompt": system + text, "max_tokens": length}),
        ("/v1/responses", greedy | {"input": items, "max_output_tokens": length}),
        ("/v1/messages", greedy | {"system": system, "messages": turns, "max_tokens": length}),
        ("/api/chat", ollama | {"messages": [{"role": "user", "content": text, "images": codes}]}),
        ("/api/generate", ollama | {"prompt": text, "images": codes}),
        ("/v1/embeddings", {"model": "embed", "input": [each[:40] for each in texts]}),
        ("/api/embed", {"model": "embed", "input": texts}),
        ("/v1/rerank", {"model": "rerank", "query": text[:20], "documents": texts}),
    ]
    path, body = rng.choices(requests, [4, 2, 2, 2, 2, 2, 1, 1, 1])[0]
    generates = body["model"] == model
    return path, body | ({"stream": rng.random() < 0.5} if generates else {})


def answers_in(value: Any) -> Iterator[str]:
    """Yields the texts and numbers of a reply in any API, and none of its ids, times or usage."""
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        is_nested = isinstance(inner, dict) or (isinstance(inner, list) and "{" in str(inner))
        if is_nested:
            yield from answers_in(inner)
        elif key in _ANSWER_KEYS and inner:
            yield str(inner)


def ask(url: str, request: Request, pause_s: float = 0) -> tuple[int, str]:
    """With a pause, it reads as a client on a slow line does."""
    with closing(send(url, request[0], json.dumps(request[1]).encode())) as connection:
        response, data = connection.getresponse(), b""
        while pause_s and len(data) < 2000 and (part := response.read(200)):
            data += part
            time.sleep(pause_s)
        lines = (data + response.read()).split(b"\n")
    chunks = [json.loads(x) for line in lines if (x := line.removeprefix(b"data: "))[:1] == b"{"]
    if any(chunk.get("error") for chunk in chunks):
        return response.status, f"error: {chunks[-1]}"
    return response.status, "".join(answers_in(chunks))


def metrics(url: str) -> Counter[str]:
    """Each metric is summed over the models that are loaded."""
    with closing(send(url, "/metrics")) as connection:
        text, sums = connection.getresponse().read().decode(), Counter[str]()
    for name, value in re.findall(r"(?m)^(?:firstword_|process_)(\w+)(?:\{.*\})? (\S+)$", text):
        sums[name] += round(float(value))
    return sums


def misbehave(url: str, rng: random.Random, request: Request) -> str:
    path, body = request
    match kind := rng.choices(["left", "silent", "refused", "unloaded"], [10, 3, 10, 1])[0]:
        case "left":
            with closing(send(url, path, json.dumps(body).encode())):
                time.sleep(rng.expovariate(5))
        case "silent":  # It stops in the middle of its body.
            with socket.create_connection(("127.0.0.1", urlsplit(url).port or 0)) as line:
                line.sendall(b"POST /api/chat HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{")
                time.sleep(rng.uniform(0, 4))
        case "refused":
            cut = vision.in_base64(vision.saved(vision.noise(40, 40))[: rng.randrange(999)])
            bad = {"model": rng.choice(CHATTING), "prompt": "a", "images": [cut]}
            if (status := ask(url, ("/api/generate", bad))[0]) != 400:
                return f"FAULT: a damaged image got {status}"
        case "unloaded":
            unload = {"model": rng.choice([*CHATTING, "embed"]), "keep_alive": 0}
            if (status := ask(url, ("/api/generate", unload))[0]) != 200:
                return f"FAULT: unloading got {status}"
    return kind


def soak(url: str, minutes: float, clients: int, seed: int) -> list[str]:
    rng = random.Random(seed)
    requests = [make_request(rng) for _ in range(max(100, round(60 * minutes)))]
    alone = [ask(url, request) for request in requests]
    events, samples, deadline = Counter[str](), [], time.monotonic() + 60 * minutes

    def client(number: int) -> Counter[str]:
        rng, own = random.Random(f"{seed} {number}"), Counter[str]()
        while time.monotonic() < deadline:
            index, luck = rng.randrange(len(requests)), rng.random()
            if luck < 0.2:
                own[misbehave(url, rng, requests[index])] += 1
                continue
            got = ask(url, requests[index], pause_s=0.2 * (luck > 0.97))
            is_right = got == alone[index] and got[0] == 200
            own["equal" if is_right else f"FAULT: request {index} got {got!r:.300}"] += 1
        return own

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, number) for number in range(clients)]
        while time.monotonic() < deadline:
            samples.append(metrics(url))
            time.sleep(1)
        for each in running:
            error = each.exception()
            events.update([f"FAULT: {error!r}"] if error else each.result())
    print(dict(events))
    return [event for event in events if event.startswith("FAULT")] + judge(url, samples, minutes)


def judge(url: str, samples: list[Counter[str]], minutes: float) -> list[str]:
    """A model's counters start again when it is loaded, so this takes their peaks."""
    faults, quarter = [], len(samples) // 4
    for name, growth in ("resident_memory_bytes", MEMORY_GROWTH_BYTES), ("open_fds", 32):
        warm, last = (
            statistics.median(s[name] for s in samples[i * quarter :][:quarter]) for i in (1, 3)
        )
        print(f"{name}: {warm:,.0f} in the second quarter, {last:,.0f} in the last")
        faults += [f"{name} grew."] * (minutes >= 5 and last - warm > growth)  # caches fill first
    peaks = {name: max(sample[name] for sample in samples) for name in _COUNTED}
    print(peaks)
    faults += [f"{name} stayed at 0." for name, peak in peaks.items() if minutes >= 5 and not peak]
    for _ in range(100):
        left = metrics(url)
        if not any(
            left[name] for name in ("kv_used_bytes", "requests_running", "requests_waiting")
        ):
            return faults
        time.sleep(0.1)
    return [*faults, "Blocks or requests are left over."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=48)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        server([*FIRSTWORD, "serve", "--config", write_config(Path(folder))]) as url,
    ):
        faults = soak(url, **vars(arguments))
    sys.exit("\n".join(faults[:20]) or None)


if __name__ == "__main__":
    main()
