"""The 1.7B model in q8 on two ranks of one thread, beside one process of two threads."""

import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np

from firstword import LLM, SamplingParams
from firstword.parallel.launch import find_mpiexec
from harness import Setting, hub_id, print_header, print_row, read_arguments

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.hosts import ADDRESSES, two_hosts

GATHER_SCRIPT = """
import time, numpy as np
from firstword import hardware
from firstword.parallel.layout import RankLayout
from firstword.parallel.mpi import Peers
peers = Peers(RankLayout(2, 1, 1))
hardware.take_share_of_cores(peers.rank, 2)
out, times = np.zeros((1, 1024), np.float32), []
gather, own = peers.all_gather((range(512), range(512, 1024))), [out[:, :512].copy()]
for _ in range(5000):
    began = time.perf_counter()
    gather(None, own, out)
    times.append(time.perf_counter() - began)
if peers.rank == 0:
    print(np.median(times) * 1e6)
"""
open_llm = partial(LLM, hub_id("1.7B"), draft="off", kv_memory="16384tokens")
_seeds = itertools.count()


def random_tokens(count: int) -> list[int]:
    return np.random.default_rng(next(_seeds)).integers(1000, 40000, count).tolist()


def decode_speed(llm: LLM, users: int) -> float:
    prompts = [random_tokens(1) for _ in range(users)]
    results = llm.generate(prompts, SamplingParams(max_tokens=48, ignore_eos=True))
    return 48 * users / max(result.timings.total_s for result in results)


def prefill_speed(llm: LLM) -> float:
    [result] = llm.generate(random_tokens(1024), SamplingParams(max_tokens=1))
    return 1024 / result.timings.ttft_s


def resident_bytes(pid: int) -> int:
    return int(re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024


def layouts(setting: Setting, weights: str) -> None:
    with open_llm(weights=weights) as one:
        setup = one._service.setup
        for option, users, target in (("tensor_parallel", 1, 85), ("pipeline_parallel", 8, 80)):
            name = f"`--{option.replace('_', '-')} 2`, `{weights}`"
            with open_llm(weights=weights, **{option: 2}) as two:
                works = [(f"{users} decoding", partial(decode_speed, users=users), f"{target}%")]
                if weights == "q4":
                    works.append(("one prompt of 1,024 tokens", prefill_speed, ""))
                for work, speed, goal in works:
                    alone, split = setting.medians(partial(speed, one), partial(speed, two))
                    figures = f"{split:.1f} of {alone:.1f} tokens/s: **{split / alone:.0%}**"
                    print_row(f"{name}, {work}", figures, goal)
                reports = two._service._cluster.job.reports.values()
                resident = max(resident_bytes(report["pid"]) for report in reports)
            shares = (
                max(report["weight_bytes"] for report in reports) / setup.weight_bytes,
                max(report["block_bytes"][0] for report in reports)
                / (16 * setup.kv_bytes_per_token),
            )
            figures = "weights **{:.0%}**, KV **{:.0%}**".format(*shares)
            print_row(
                f"{name}, the larger rank", f"{figures}; {resident / 1e6:.0f} MB resident", "60%"
            )


def all_gather(setting: Setting) -> None:
    def microseconds(prefix: list[str], flags: list[str], variables: dict[str, str]) -> str:
        command = [*prefix, find_mpiexec(), *flags, "-n", "2", sys.executable, "-c", GATHER_SCRIPT]
        return f"{float(subprocess.check_output(command, env=os.environ | variables)):.0f} µs"

    print_row("All-gather of 4 KB in shared memory", microseconds([], [], {}), "about 8")
    with tempfile.TemporaryDirectory() as folder, two_hosts(Path(folder)) as (prefix, variables):
        flags = ["-localhost", ADDRESSES[0], "-hosts", ",".join(ADDRESSES)]
        print_row("The same by TCP over veth", microseconds(prefix, flags, variables), "about 50")


def p99_gap(llm: LLM, disturbed: bool) -> float:
    done = threading.Event()

    def send_long_prompts() -> None:
        while disturbed and not done.is_set():
            llm.generate(random_tokens(1000), SamplingParams(max_tokens=1))

    other, times = threading.Thread(target=send_long_prompts), []
    for _ in llm.stream(random_tokens(1), SamplingParams(max_tokens=300, ignore_eos=True)):
        times.append(time.perf_counter())
        if len(times) == 1:
            other.start()
    done.set()
    other.join()
    return float(np.quantile(np.diff(times), 0.99)) * 1000


def disaggregation(setting: Setting) -> None:
    with open_llm(prefill_replicas=1, kv_memory="2048tokens") as llm:
        for _ in range(2):  # as on a server that has run a while, its pool's memory is committed
            llm.generate(random_tokens(1000), SamplingParams(max_tokens=1))
        vars(llm._service._router.traffic).update(transfers=0, moved_bytes=0, seconds=0)
        quiet, busy = setting.take_turns(*(partial(p99_gap, llm, each) for each in (False, True)))
        traffic = llm._service._router.traffic
    rise = statistics.median(b / a for a, b in zip(quiet, busy, strict=True)) - 1
    figures = f"{statistics.median(quiet):.0f} to {statistics.median(busy):.0f} ms: **{rise:+.0%}**"
    print_row("`--prefill-replicas 1`: p99 gap while 1,000-token prompts arrive", figures, "+25%")
    size, seconds = traffic.moved_bytes / traffic.transfers, traffic.seconds / traffic.transfers
    print_row("The KV transfer of one such prompt", f"{size / 1e6:.0f} MB in {seconds:.2f} s", "")


def main() -> None:
    setting = read_arguments(__doc__)
    print_header("1.7B on two ranks", "Measured", "Target")
    for weights in filter(setting.wants, ("q8", "q4")):
        layouts(setting, weights)
    for part in (all_gather, disaggregation):
        if setting.wants(part.__name__):
            part(setting)


if __name__ == "__main__":
    main()
