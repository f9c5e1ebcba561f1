"""How CPU time and memory grow when a job has ten times its usual size. Linear growth gives 10.

The models are tiny, so that the work around them shows. Time is this process's CPU time. Memory is
the peak that tracemalloc sees in a further run, which leaves out weights and KV.
"""

import argparse
import asyncio
import io
import json
import os
import re
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import numpy as np

from firstword import LLM, AsyncLLM, SamplingParams
from firstword.cli import app
from firstword.disk_cache.store import KVStore
from harness import print_header, print_row

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.checkpoints import save_tiny
from support.encoders import save_embedder
from support.serving import serving

Work = Iterator[Callable[[], object]]  # it prepares a job in the current folder, and yields it


def texts(count: int) -> list[str]:
    return [f"{index} " + "the text and " * 20 for index in range(count)]


def command(line: str) -> None:
    with redirect_stderr(io.StringIO()):
        app(line.split(), standalone_mode=False)


def batch(count: int, resumes: bool = False) -> Work:
    Path("in.csv").write_text("\n".join(["text", *texts(count)]))
    line = "run llama --input=in.csv --output=out.jsonl --template={text} --max-tokens=4"

    def run() -> None:
        if not resumes:
            Path("out.jsonl").unlink(missing_ok=True)
        command(line)

    yield run
    Path("out.jsonl").unlink()


def disk_cache(count: int) -> Work:
    """Writes twice as many entries as fit, and reads those that are left."""
    block = np.zeros(4096, np.uint8)

    def run() -> None:
        store, keys = KVStore(Path("cache")), range(2 * count)
        for first in keys[::16]:
            entries = [(f"{key:040}"[::-1], block, key) for key in keys[first : first + 16]]
            store.write(entries, "model", max_bytes=count * 8192)
        assert all(store.read(f"{key:040}"[::-1]) is not None for key in keys[count:])
        store.clear("model")

    yield run


def embed_in_library(count: int) -> Work:
    given = texts(count)
    with LLM("bert") as llm:
        yield lambda: llm.embed(given)


def embed_concurrently(count: int) -> Work:
    async def run() -> None:
        async with AsyncLLM("bert") as llm:
            await asyncio.gather(*map(llm.embed, texts(count)))

    yield lambda: asyncio.run(run())


def embed_file(count: int) -> Work:
    Path("in.txt").write_text("\n".join(texts(count)))
    yield lambda: command("embed bert --input=in.txt --output=vectors.jsonl")


def embed_over_http(count: int) -> Work:
    body = json.dumps({"input": texts(count)}).encode()

    def run() -> None:
        reply = server.send("/v1/embeddings", body).getresponse()
        assert reply.status == 200
        while reply.read(1 << 16):
            pass

    with serving("bert") as server:
        yield run


def chat_turn(count: int) -> Work:
    """Answers a chat of so many turns, all of which are in the prefix cache."""
    chat = [{"role": role, "content": "the"} for role in ["user", "assistant"] * count + ["user"]]
    with LLM("llama") as llm:
        yield lambda: llm.chat(chat, SamplingParams(max_tokens=1))


JOBS: dict[str, tuple[int, Callable[[int], Work]]] = {
    "Batch rows": (500, batch),
    "Batch rows that are already done": (500, lambda count: batch(count, resumes=True)),
    "Disk cache entries": (1000, disk_cache),
    "Texts in one `LLM.embed`": (500, embed_in_library),
    "Concurrent calls of `AsyncLLM.embed`": (200, embed_concurrently),
    "Texts in `firstword embed --input`": (500, embed_file),
    "Texts in one HTTP request": (200, embed_over_http),
    "Turns before a chat's next answer": (50, chat_turn),
}


def measure(job: Callable[[int], Work], count: int) -> tuple[float, int]:
    """Returns the job's CPU seconds and its peak bytes."""
    with contextmanager(job)(count) as run:
        run()  # this fills the caches, and the results that a batch resumes
        began_s = time.process_time()
        run()
        cpu_s = time.process_time() - began_s
        tracemalloc.start()
        run()
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return cpu_s, peak_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run only rows whose name this pattern finds")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        # Idle threads spin, which would count as CPU time.
        os.environ.update(FIRSTWORD_CACHE_DIR=f"{folder}/cache", FIRSTWORD_THREADS="1")
        save_tiny("llama", Path("llama"), max_position_embeddings=16384)
        save_embedder("bert", Path(folder)).rename("bert")
        print_header("Job", "N", "Time ratio", "Memory ratio", "s at 10 N", "MB at 10 N")
        for name, (count, job) in JOBS.items():
            if re.search(only, name):
                (usual_s, usual), (large_s, large) = measure(job, count), measure(job, 10 * count)
                ratios = f"{large_s / usual_s:.1f}", f"{large / usual:.1f}"
                print_row(name, count, *ratios, f"{large_s:.2f}", f"{large / 1e6:.1f}")


if __name__ == "__main__":
    main()
