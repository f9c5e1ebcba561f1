"""Many clients, good and bad, against a small KV pool; then a flood. Exits with 1 on any fault."""

import argparse
import http.client
import json
import random
import re
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from harness import FIRSTWORD, hub_id, server
from prompts import CHATS

HANG_S, MEMORY_GROWTH_BYTES, FLOOD = 300, 32 << 20, 640
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
Request = tuple[str, dict[str, Any]]
BAD = [
    b"{",
    b'{"prompt": [99999999]}',
    b'{"prompt": "a", "temperature": -1}',
    b'{"prompt": "a", "guided_json": {"$ref": "#"}}',
    json.dumps({"prompt": "too long " * 3000}).encode(),
]


def make_request(rng: random.Random) -> Request:
    body: dict[str, Any] = {"seed": rng.getrandbits(32), "temperature": rng.choice([0, 0.8])}
    body |= {"max_tokens": rng.randint(1, 40), "return_token_ids": True}
    system = {"role": "system", "content": " ".join(CHATS[: rng.randint(1, 3)])}
    messages = [system, {"role": "user", "content": rng.choice(CHATS)}]
    fields = {f"key{rng.randrange(999)}": {"enum": ["a", "é"]}, "count": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    match rng.choices(["chat", "text", "schema", "tool", "long"], [6, 6, 4, 1, 1])[0]:
        case "chat":
            return CHAT, body | {"messages": messages, "n": rng.choice([1, 1, 2])}
        case "text":
            return TEXT, body | {"prompt": rng.choice(CHATS), "frequency_penalty": 0.5, "stop": "."}
        case "schema":
            return CHAT, body | {"messages": messages, "structured_outputs": {"json": schema}}
        case "tool":
            tools = [{"type": "function", "function": {"name": "save", "parameters": schema}}]
            return CHAT, body | {"messages": messages, "tools": tools, "tool_choice": "required"}
    return TEXT, body | {"prompt": rng.choices(range(1000, 9000), k=rng.randint(500, 1200))}


def send(url: str, path: str, body: bytes | None = None) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=HANG_S)
    connection.request("POST" if body else "GET", path, body)
    return connection


def ask(url: str, request: Request, streamed: bool) -> tuple[int, dict[int, list[object]]]:
    """The status, and each choice's tokens and finish reason."""
    path, body = request
    with closing(send(url, path, json.dumps(body | {"stream": streamed}).encode())) as connection:
        response = connection.getresponse()
        text = response.read().decode()
    answers: dict[int, list[object]] = {}
    for chunk in map(json.loads, re.findall(r"(?m)^(?:data: )?(\{.*)", text)):
        for choice in chunk.get("choices", ()):
            ending = filter(None, [choice["finish_reason"]])
            answers.setdefault(choice["index"], []).extend([*choice.get("token_ids", ()), *ending])
    return response.status, answers


def metric(url: str, name: str) -> float:
    with closing(send(url, "/metrics")) as connection:
        return float(
            re.findall(rf"(?m)^\w*{name} (.*)", connection.getresponse().read().decode())[0]
        )


def soak(url: str, minutes: float, clients: int, seed: int) -> list[str]:
    rng = random.Random(seed)
    requests = [make_request(rng) for _ in range(max(20, round(40 * minutes)))]
    alone = [ask(url, request, streamed=False) for request in requests]
    events, memory, deadline = [], [], time.monotonic() + 60 * minutes

    def client(number: int) -> None:
        rng = random.Random(f"{seed} {number}")
        while time.monotonic() < deadline:
            index, luck, streamed = rng.randrange(len(requests)), rng.random(), rng.random() < 0.5
            if luck < 0.1:
                with closing(send(url, TEXT, rng.choice(BAD))) as connection:
                    status = connection.getresponse().status
                events.append("refused" if status == 400 else f"FAULT: a bad request got {status}")
            elif luck < 0.25:
                path, body = requests[index]
                with closing(send(url, path, json.dumps(body | {"stream": streamed}).encode())):
                    time.sleep(rng.expovariate(0.5))
                events.append("left")
            else:
                got = ask(url, requests[index], streamed)
                right = got == alone[index] and got[0] == 200
                events.append("equal" if right else f"FAULT: request {index} got {got}")

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, number) for number in range(clients)]
        while time.monotonic() < deadline:
            memory.append(metric(url, "resident_memory_bytes"))
            time.sleep(1)
        events += [f"FAULT: {error!r}" for each in running if (error := each.exception())]
    quarter = len(memory) // 4
    warm, last = (statistics.median(memory[i * quarter :][:quarter]) for i in (1, 3))
    preemptions = metric(url, "preemptions_total")
    print(f"{dict(Counter(events))}; {preemptions:.0f} preemptions")
    print(f"Resident: {warm / 1e6:.0f} MB in the second quarter, {last / 1e6:.0f} MB in the last")
    faults = [event for event in events if event.startswith("FAULT")]
    faults += ["Memory grew."] * (last - warm > MEMORY_GROWTH_BYTES)
    return faults + ["The pool was too large to test."] * (not preemptions)


def flood(url: str) -> list[str]:
    request = TEXT, {"prompt": CHATS[0], "max_tokens": 24, "ignore_eos": True, "seed": 0}
    request[1]["return_token_ids"] = True
    expected, together = ask(url, request, streamed=False), threading.Barrier(FLOOD)

    def client(_: int) -> tuple[object, float]:
        together.wait()
        began = time.perf_counter()
        got = ask(url, request, streamed=False)
        return "equal" if got == expected else got[0], time.perf_counter() - began

    with ThreadPoolExecutor(FLOOD) as pool:
        results = list(pool.map(client, range(FLOOD)))
    counts = Counter(kind for kind, _ in results)
    slowest = max((seconds for kind, seconds in results if kind == 429), default=0)
    print(f"{FLOOD} at once: {dict(counts)}; the slowest 429 took {slowest:.2f} s")
    return [] if counts.keys() == {"equal", 429} else [f"The flood got {counts}."]


def leaks(url: str) -> list[str]:
    for _ in range(100):
        if not any(metric(url, name) for name in ("kv_used_bytes", "running", "waiting")):
            return []
        time.sleep(0.1)
    return ["Blocks or requests are left over."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with server([*FIRSTWORD, "serve", hub_id("135M"), "--kv-memory", "1536tokens"]) as url:
        faults = soak(url, **vars(arguments)) + leaks(url) + flood(url) + leaks(url)
    sys.exit("\n".join(faults[:20]) or None)


if __name__ == "__main__":
    main()
