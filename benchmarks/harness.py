"""What the benchmarks share: the peer's programs, servers, turn-taking and tables."""

import argparse
import json
import re
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from firstword.hardware import usable_cores

FIRSTWORD = [sys.executable, "-m", "firstword"]
THREADS = usable_cores()


def hub_id(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


@dataclass(frozen=True)
class Setting:
    llama_cpp: Path
    ggufs: Path
    rounds: int
    only: str
    ik: Path | None = None  # the folder with ik_llama.cpp's programs

    def gguf(self, size: str, kind: str) -> str:
        return str(self.ggufs / f"{size}-{kind}.gguf")

    def peer(self, program: str, model: str, *flags: object) -> list[str]:
        return [
            str(part) for part in (self.llama_cpp / program, "-m", model, "-t", THREADS, *flags)
        ]

    def wants(self, name: str) -> bool:
        return re.search(self.only, name) is not None

    def take_turns(self, *runs: Callable[[], float]) -> list[list[float]]:
        """Each run's figures. They alternate, so that a change in the machine reaches them all."""
        return [
            list(own)
            for own in zip(*([run() for run in runs] for _ in range(self.rounds)), strict=True)
        ]

    def medians(self, *runs: Callable[[], float]) -> list[float]:
        return [statistics.median(own) for own in self.take_turns(*runs)]


def _absolute(text: str) -> Path:
    return Path(text).absolute()


def read_arguments(about: str | None) -> Setting:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("llama_cpp", type=Path, help="the folder with llama.cpp's programs")
    parser.add_argument(
        "ggufs", type=_absolute, help="the folder with files such as 360M-Q4_0.gguf"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="run only rows whose name this pattern finds")
    parser.add_argument("--ik", type=_absolute, help="the folder with ik_llama.cpp's programs")
    return Setting(**vars(parser.parse_args()))


def output_of(command: Sequence[object]) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def json_of(command: Sequence[object]) -> Any:
    return json.loads(output_of(command))


@contextmanager
def server(command: Sequence[object]) -> Iterator[str]:
    """Its URL, once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, quiet = f"http://127.0.0.1:{port}", subprocess.DEVNULL
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(arguments, stdout=quiet, stderr=quiet) as process:
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    sys.exit(f"This server did not start: {arguments}")
                time.sleep(0.1)
            yield url
        finally:
            process.kill()


def _is_healthy(url: str) -> bool:
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health").close()
    except OSError:
        return False
    return True


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print("|" + "---|" * len(names))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
