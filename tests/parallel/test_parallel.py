"""Several processes give bit-identical output to one, and outlive the loss of any of them."""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from firstword import LLM, EngineError, ModelError, OptionError, SamplingParams, hardware
from firstword.parallel import cluster, launch, mpi_job
from support.checkpoints import FAMILIES, RELATIVES, SMOL, copy_of
from support.commands import FIRSTWORD, require
from support.hosts import ADDRESSES, ip, two_hosts
from support.logits import drawn_logits, random_tokens, wait_for_release
from support.serving import serving
from support.waiting import wait_until

pytestmark = pytest.mark.slow

SHARED = random_tokens(80)
PROMPTS = [SHARED + random_tokens(9 * i, seed=i + 1) for i in range(5)]
PARAMS = [
    SamplingParams(
        seed=i,
        max_tokens=80,
        ignore_eos=True,
        frequency_penalty=0.3,
        logprobs=2,
        prompt_logprobs=1 if i == 3 else None,
    )
    for i in range(5)
]


def sampled(llm, cache_salt="sampled"):
    """The salt keeps it from finding what `answers` has left in the caches."""
    results = llm.generate(PROMPTS, [replace(params, cache_salt=cache_salt) for params in PARAMS])
    return [(r.token_ids, r.logprobs, r.prompt_logprobs) for r in results]


def answers(llm):
    """Recording the logits takes sampling away from the ranks, so `sampled` is checked too."""
    with drawn_logits() as logits:
        return sampled(llm, cache_salt=None), dict(logits)


@functools.cache
def alone(model, **formats):
    with LLM(model, draft="off", **formats) as llm:
        return answers(llm)


def engines(llm):
    return llm._service._router.engines


def pids(service):
    return [report["pid"] for _, report in sorted(service._cluster.job.reports.items())]


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def is_alive(pid):
    try:
        return ") Z" not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


@pytest.mark.parametrize("weights", ["q8", "q4"])
@pytest.mark.parametrize(
    "layout",
    [
        {"tensor_parallel": 2},
        {"tensor_parallel": 3},  # more ranks than KV heads
        {"pipeline_parallel": 2},
        {"pipeline_parallel": 3},
        {"tensor_parallel": 2, "pipeline_parallel": 2},
        {"replicas": 2},
        {"prefill_replicas": 1},
        {"prefill_replicas": 1, "tensor_parallel": 2, "kv_cache": "turbo4"},
    ],
    ids=lambda layout: " ".join(f"{key}={value}" for key, value in layout.items()),
)
def test_a_layout_is_bit_identical_to_one_process(tiny_of, layout, weights):
    model = tiny_of("llama deep")
    with LLM(model, weights=weights, kv_memory="224tokens", **layout) as llm:
        expected = alone(model, weights=weights, kv_cache=layout.get("kv_cache"))
        assert answers(llm) == expected
        assert sum(engine.counters.cached_tokens for engine in engines(llm))
        assert sum(engine.scheduler.num_preemptions for engine in engines(llm))
        assert all(engine.counters.steps for engine in engines(llm))
        assert bool(llm._service._router.traffic.moved_bytes) == ("prefill_replicas" in layout)
        assert sampled(llm) == expected[0]
        wait_for_release(*engines(llm))
        ranks = pids(llm._service)
    assert not any(map(is_alive, ranks))


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("llama", *RELATIVES)])
def test_every_family_can_be_split(tiny_of, family):
    """Llama is split above. graph/test_shares.py splits the relatives, without processes."""
    stages = 1 if family == "gemma4_text" else 2  # all its layers share KV
    with LLM(tiny_of(family), tensor_parallel=2, pipeline_parallel=stages) as llm:
        assert answers(llm) == alone(tiny_of(family))
        assert sampled(llm) == alone(tiny_of(family))[0]


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_windows_and_states_are_transferred(tiny_of, family):
    with LLM(tiny_of(family), prefill_replicas=1, pipeline_parallel=2) as llm:
        assert answers(llm) == alone(tiny_of(family))
        assert sampled(llm) == alone(tiny_of(family))[0]
        computed = engines(llm)[0].counters.computed_tokens
        llm.generate(random_tokens(300, seed=9), SamplingParams(max_tokens=1))
        assert engines(llm)[0].counters.computed_tokens - computed <= 32
        wait_for_release(*engines(llm))


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_long_prompt_has_chunks_in_both_stages_at_once(tiny_of, family):
    first, depths = random_tokens(700), []
    params = SamplingParams(seed=1, max_tokens=4, logprobs=2, prompt_logprobs=1)

    def logprobs(llm):
        prompts = first, first[:690] + random_tokens(300, seed=1)
        results = [llm.generate(prompt, params)[0] for prompt in prompts]
        assert results[1].cached_tokens
        return [(result.prompt_logprobs, result.logprobs) for result in results]

    with LLM(tiny_of(family)) as one, LLM(tiny_of(family), pipeline_parallel=2) as two:
        scheduler, record = engines(two)[0].scheduler, engines(two)[0].scheduler.record

        def watched(chunk, prompt_logprobs):
            depths.append(len(chunk.sequence.in_flight))
            record(chunk, prompt_logprobs)

        scheduler.record = watched
        assert logprobs(two) == logprobs(one) and max(depths) == 2
        wait_for_release(*engines(two))


def test_a_real_model_whose_heads_do_not_divide(smol):
    chat = [{"role": "user", "content": "Hi"}]
    params = SamplingParams(seed=1, logprobs=3, max_tokens=12)
    with LLM(SMOL, tensor_parallel=2) as llm:
        assert llm.chat(chat, params).logprobs == smol.chat(chat, params).logprobs
        reports, setup = llm._service._cluster.job.reports.values(), llm._service.setup
    assert sum(report["block_bytes"][0] for report in reports) == 16 * setup.kv_bytes_per_token
    assert all(report["weight_bytes"] < 0.7 * setup.weight_bytes for report in reports)


def test_only_the_blocks_that_a_replica_lacks_are_sent(tiny_llama):
    first, one = random_tokens(161), SamplingParams(max_tokens=1)
    with LLM(tiny_llama, prefill_replicas=1, kv_cache="q8") as llm:
        traffic, block = llm._service._router.traffic, llm._service.setup.groups[0].block_bytes
        assert llm.generate(first, one)[0].cached_tokens == 0
        assert traffic.moved_bytes == 10 * block
        assert llm.generate(first + random_tokens(80, seed=1), one)[0].cached_tokens == 160
        assert traffic.moved_bytes == 15 * block
        assert engines(llm)[0].counters.computed_tokens == 2
        stream = llm.stream(random_tokens(900, seed=2), SamplingParams(max_tokens=100))
        next(stream)
        stream.close()
        wait_for_release(*engines(llm))


def test_replicas_are_chosen_by_prefix_and_load(tiny_llama):
    prompts = [random_tokens(200, seed=seed) for seed in range(4)]
    one = SamplingParams(max_tokens=1)
    with LLM(tiny_llama, replicas=2) as llm:
        llm.generate(prompts, one)
        assert all(engine.counters.prompt_tokens for engine in engines(llm))
        assert [llm.generate(prompt, one)[0].cached_tokens for prompt in prompts] == [192] * 4


@pytest.mark.parametrize(
    ("layout", "rank", "stop"),
    [
        ({"tensor_parallel": 2}, 1, signal.SIGKILL),
        ({"pipeline_parallel": 2}, 0, signal.SIGSTOP),
        ({"prefill_replicas": 1}, 1, signal.SIGKILL),
    ],
)
def test_losing_a_rank_loses_and_repeats_no_token(tiny_llama, monkeypatch, layout, rank, stop):
    monkeypatch.setattr(mpi_job, "SILENT_BEATS", 4)
    settings = {"max_tokens": 900, "seed": 1, "extra_body": {"ignore_eos": True}, "logprobs": 0}
    with serving(tiny_llama, **layout) as server:
        expected = server.complete(SHARED, **settings).choices[0].logprobs.token_logprobs
        before, logprobs = pids(server.service), []
        for chunk in server.complete(SHARED, stream=True, **settings):
            if not logprobs:
                os.kill(before[rank], stop)
                wait_until(lambda: server.fetch("/health").status == 503)
            logprobs += chunk.choices[0].logprobs.token_logprobs
        assert logprobs == expected
        wait_until(lambda: server.fetch("/health").status == 200)
        # The prefix cache went with the ranks.
        assert server.complete(SHARED, **settings).choices[0].logprobs.token_logprobs == expected
        assert server.metric("restarts_total") == 1 and not any(map(is_alive, before))


def test_restarts_are_bounded(tiny_llama, monkeypatch):
    monkeypatch.setattr(cluster, "MAX_RESTARTS", 1)
    with LLM(tiny_llama, tensor_parallel=2) as llm:
        os.kill(pids(llm._service)[0], signal.SIGKILL)
        wait_until(lambda: llm._service._cluster.restarts)
        os.kill(pids(llm._service)[0], signal.SIGKILL)
        with pytest.raises(EngineError, match="given up"):
            llm.generate(SHARED, SamplingParams(max_tokens=900, ignore_eos=True))


def test_after_the_last_restart_the_server_fails_and_leaves_no_frozen_rank(tiny_llama, tmp_path):
    script = (
        "import firstword.cli, firstword.parallel.cluster as c; c.MAX_RESTARTS, c._PAUSE_S = 1, 0;"
        "firstword.cli.main()"
    )
    model = copy_of(tiny_llama, tmp_path)
    command = [sys.executable, "-c", script, "serve", model, "--port=0", "--tensor-parallel=2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Serving" in line for line in process.stderr)
            [mpiexec] = (pid for pid in children(process.pid) if children(pid))
            [proxy] = children(mpiexec)
            (model / "model.safetensors").unlink()
            for rank in (ranks := children(proxy)):
                os.kill(rank, signal.SIGSTOP)
            os.kill(proxy, signal.SIGKILL)  # it would otherwise end them
            assert process.wait(60) == 1 and len(ranks) == 2
            wait_until(lambda: not any(map(is_alive, ranks)), seconds=10)
            assert "given up" in process.stderr.read().splitlines()[-1]
        finally:
            process.kill()


def test_open_mpi_s_mpiexec_is_refused_with_a_remedy(tiny_llama, tmp_path, monkeypatch):
    (program := tmp_path / "mpiexec").write_text("#!/bin/sh\necho 'mpiexec (Open MPI) 5.0.11'\n")
    program.chmod(0o700)
    monkeypatch.setattr(shutil, "which", lambda *_, **__: str(program))
    with pytest.raises(OptionError, match=r"Open MPI.*pip install mpich"):
        LLM(tiny_llama, replicas=2)


def test_ranks_share_the_cores_rest_when_idle_and_end_with_their_server(tiny_llama):
    script = (
        "import sys, firstword; llm = firstword.LLM(sys.argv[1], tensor_parallel=2);"
        "llm.generate('a'); print([r['pid'] for r in llm._service._cluster.job.reports.values()]);"
        "sys.stdout.flush(); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tiny_llama], **pipes) as process:
        ranks = json.loads(process.stdout.readline())
        first, second = map(os.sched_getaffinity, ranks)
        assert first | second <= os.sched_getaffinity(0)
        if len(hardware._cores(Path("/"))) > 1:
            assert first.isdisjoint(second)
        else:
            assert first == second == os.sched_getaffinity(0)

        def ticks():
            fields = (Path(f"/proc/{pid}/stat").read_text().split()[13:15] for pid in ranks)
            return sum(int(field) for pair in fields for field in pair)

        before = ticks()
        time.sleep(1)
        assert ticks() - before < 10  # spinning would be 200
        process.kill()
    wait_until(lambda: not any(map(is_alive, ranks)))


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        ("llama", {"tensor_parallel": 7}, "6 attention heads"),
        ("llama", {"pipeline_parallel": 3}, "at most 2 stages"),
        ("gemma4_text", {"pipeline_parallel": 2}, "at most 1 stages"),
        ("llama", {"hosts": ["localhost", "localhost"]}, "2 hosts for 1 ranks"),
        ("llama", {"hosts": "-oProxyCommand=x"}, "host names"),
        ("llama", {"replicas": 2, "backend": "reference"}, "one process"),
        ("llama", {"replicas": 2, "kv_memory": "9TB"}, "Lower it"),
    ],
)
def test_an_impossible_layout_is_refused(tiny_of, family, options, words):
    with pytest.raises(OptionError, match=words):
        LLM(tiny_of(family), **options)


def test_a_missing_extra_and_a_rank_s_own_error_are_reported(tiny_llama, tmp_path, monkeypatch):
    (copy_of(tiny_llama, tmp_path) / "model.safetensors").write_bytes(b"")
    with pytest.raises(ModelError, match="is empty"):
        LLM(tmp_path / "model", replicas=2)
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    with pytest.raises(OptionError, match=r"\[cluster\]"):
        LLM(tiny_llama, replicas=2)


@pytest.mark.parametrize(
    "layout",
    [("--tensor-parallel", "2"), ("--pipeline-parallel", "2"), ("--prefill-replicas", "1")],
)
def test_two_hosts(tiny_llama, tmp_path, layout):
    require(shutil.which("ip") and os.geteuid() == 0, "iproute2, and root")
    rows = [{"id": i, "prompt": p, "seed": i, "logprobs": 2} for i, p in enumerate(PROMPTS)]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, rows)))
    command = [*FIRSTWORD, "run", tiny_llama, "--max-tokens", "60", "--kv-memory", "224tokens"]

    def run(name, prefix=(), flags=(), variables=()):
        files = "--input", tmp_path / "in", "--output", tmp_path / name
        environment = os.environ | dict(variables)
        subprocess.run(
            [*prefix, *command, *files, *flags], env=environment, check=True, timeout=200
        )
        return [json.loads(line)["logprobs"] for line in (tmp_path / name).read_text().splitlines()]

    with two_hosts(tmp_path) as (prefix, variables):
        flags = *layout, "--hosts", ",".join(ADDRESSES)
        assert run("two", prefix, flags, variables) == run("one")
        [link] = json.loads(ip("-n", prefix[-1], "-json", "-stats", "link", "show", "eth0"))
    assert link["stats64"]["tx"]["bytes"] + link["stats64"]["rx"]["bytes"] > 40_000


def test_a_restart_waits_out_a_short_outage(tiny_llama, monkeypatch):
    monkeypatch.setattr(cluster, "_PAUSE_S", 0.2)
    with LLM(tiny_llama, tensor_parallel=2) as llm:
        outage = [OptionError("Cannot reach b"), "127.0.0.1"]
        with mock.patch.object(launch, "own_address", side_effect=outage):
            os.kill(pids(llm._service)[0], signal.SIGKILL)
            assert answers(llm) == alone(tiny_llama)


def test_a_forked_child_does_not_end_the_ranks(tiny_llama):
    with LLM(tiny_llama, tensor_parallel=2) as llm:
        if (child := os.fork()) == 0:
            llm._service._cluster.close()
            os._exit(0)
        os.waitpid(child, 0)
        assert llm.generate("a") and llm._service._cluster.restarts == 0
