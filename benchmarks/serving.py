"""The 360M model over HTTP, beside llama-server with as many slots as clients."""

import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

from firstword import LLM, SamplingParams
from firstword.insight.client import Client, TimedRequest
from harness import FIRSTWORD, Setting, hub_id, print_header, print_row, read_arguments, server

MODEL = hub_id("360M")
OURS = [*FIRSTWORD, "serve", MODEL, "--draft", "off"]
TARGET_MS = 150
# Its answer is endless ASCII, so that every token is a chunk.
COUNTING = ", ".join(map(str, range(1, 12))) + ","


def tokens(count: int) -> list[int]:
    return random.choices(range(1000, 40000), k=count)


def ask(url: str, prompt: str | list[int], output_tokens: int) -> TimedRequest:
    exchange = Client(url).complete("any", prompt, output_tokens)
    if exchange.error or exchange.output_tokens != output_tokens:
        raise SystemExit(f"A request failed or ended early: {exchange.error}")
    return exchange


def crowd_seconds(url: str, clients: int, shared: int, own: int, output: int) -> float:
    prefix, began = tokens(shared), time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda _: ask(url, prefix + tokens(own), output), range(clients)))
    return time.perf_counter() - began


def peer_server(setting: Setting, slots: int, context: int, kind: str = "Q8_0") -> list[str]:
    return setting.peer(
        "llama-server", setting.gguf("360M", kind), "-np", slots, "-c", slots * context
    )


def crowd(
    setting: Setting, name: str, target: float, clients: int, *sizes: int, kind: str = "Q8_0"
) -> None:
    """Beside Q8_0 we run our own q8, and otherwise the peer's file."""
    own = [setting.gguf("360M", kind) if x == MODEL and kind != "Q8_0" else x for x in OURS]
    peer = peer_server(setting, clients, sum(sizes) + 256, kind)
    with server(own) as ours, server(peer) as theirs:
        runs = (partial(crowd_seconds, url, clients, *sizes) for url in (ours, theirs))
        own_s, peer_s = setting.medians(*runs)
    print_row(
        name, f"{own_s:.2f} s", f"{peer_s:.2f} s", f"**{peer_s / own_s:.2f}** times sooner", target
    )


def interruption(url: str) -> tuple[float, float]:
    """A running stream's longest gap while a long prompt arrives, and that prompt's slowdown."""
    idle = ask(url, tokens(2000), 1)
    ask(url, COUNTING, 1)  # With its prompt in the cache, even a slow server streams at once.
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(ask, url, COUNTING, 200)
        time.sleep(0.5)
        long, stream = ask(url, tokens(2000), 1), running.result()
    if not stream.text_at[0] < long.sent_at < stream.text_at[-1]:
        raise SystemExit("The stream was not running when the long prompt arrived.")
    return max(b - a for a, b in pairwise(stream.text_at)), long.latency_s / idle.latency_s


def long_prompt(setting: Setting, name: str) -> None:
    command = [*OURS, "--tpot-target", TARGET_MS]
    with server(command) as ours, server(peer_server(setting, 2, 2304)) as theirs:
        rounds = [(*interruption(ours), *interruption(theirs)) for _ in range(setting.rounds)]
    gap, slowdown, peer_gap, peer_slowdown = map(statistics.median, zip(*rounds, strict=True))
    worst = max(figures[0] for figures in rounds)
    print_row(
        *(
            f"{name}: a stream's longest gap",
            f"{gap:.3f} s (worst round {worst:.3f})",
            f"{peer_gap:.2f} s",
        ),
        *(f"**{gap * 1000 / TARGET_MS:.2f}** times `--tpot-target {TARGET_MS}`", "under 1.5"),
    )
    print_row(
        f"{name}: its time over that on an idle server",
        f"**{slowdown:.2f}**",
        f"{peer_slowdown:.2f}",
        "",
        "under 1.5",
    )


def http_overhead(setting: Setting, name: str) -> None:
    params = SamplingParams(temperature=0, max_tokens=32, ignore_eos=True)

    def speed(run: Callable[[], object]) -> float:
        began = time.perf_counter()
        run()
        return 32 / (time.perf_counter() - began)

    # Many short turns: the difference is smaller than the machine's drift.
    with server(OURS) as url, LLM(MODEL, draft="off") as llm:
        rounds = [
            (speed(lambda: ask(url, COUNTING, 32)), speed(lambda: llm.generate(COUNTING, params)))
            for _ in range(10 * setting.rounds)
        ]
    http, library = map(statistics.median, zip(*rounds, strict=True))
    print_row(name, f"{http:.1f} tokens/s", "", f"**{http / library:.1%}** of the library's", "95%")


def main() -> None:
    setting = read_arguments(__doc__)
    print_header("Work", "firstword", "llama-server", "Result", "Target")
    if setting.wants(name := "8 requests, 1,024 shared + 32 tokens in, 32 out"):
        crowd(setting, name, 6, 8, 1024, 32, 32)
    if setting.wants(name := "16 unrelated requests, 128 tokens in, 128 out"):
        crowd(setting, name, 1.5, 16, 0, 128, 128)
    if setting.wants(name := "The same 16 on Q4_0"):
        crowd(setting, name, 2.5, 16, 0, 128, 128, kind="Q4_0")
    if setting.wants(name := "A 2,000-token prompt arrives"):
        long_prompt(setting, name)
    if setting.wants(name := "One client streaming over HTTP"):
        http_overhead(setting, name)


if __name__ == "__main__":
    main()
