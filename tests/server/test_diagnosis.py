"""Each test provokes one kind of slowness on a real server, follows the advice, and sees it ease.

The servers tell the time by a simulated machine, so the real one's speed and load change nothing.
"""

import contextlib
import json
import math
import statistics
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from firstword import hardware
from firstword.config import EngineOptions
from firstword.engine.engine import Engine
from firstword.server.monitor.diagnosis import Pressure, Sample, diagnose
from firstword.service.offers import Offer
from firstword.service.registry import Registry
from support.logits import random_tokens
from support.serving import serving, serving_registry
from support.waiting import wait_until

pytestmark = pytest.mark.slow

TIMED = "engine.engine", "engine.job", "service.service", "server.monitor.live"


class Machine:
    """A step takes `megabyte_s` for each MB that it reads, and `row_s` of one thread for a row.

    Each engine has a clock of its own, which only its steps advance, and only until `pause_at`.
    """

    def __init__(self, monkeypatch):
        self.megabyte_s, self.row_s = 0.01, 0.0001
        self.now = self.resumed_at = self.pause_at = 1.0
        self._own, step, finish = threading.local(), Engine.step, Engine._finish_step

        def step_unless_paused(engine, meanwhile):
            self._own.now = max(getattr(self._own, "now", 0), self.resumed_at)
            return step(engine, meanwhile) if self._own.now < self.pause_at else time.sleep(0.001)

        def finish_later(engine, in_flight):
            size, work = in_flight.batch.size, self.setup.step
            megabytes = (work.matrix_bytes(size.rows) + size.context * work.kv_bytes) / 1e6
            self._own.now += (
                megabytes * self.megabyte_s + size.rows * self.row_s / self.setup.threads
            )
            self.now = max(self.now, self._own.now)
            finish(engine, in_flight)

        monkeypatch.setattr(Engine, "step", step_unless_paused)
        monkeypatch.setattr(Engine, "_finish_step", finish_later)
        clock = SimpleNamespace(perf_counter=self.read_clock, sleep=time.sleep)
        for module in TIMED:
            monkeypatch.setattr(f"firstword.{module}.time", clock)

    def read_clock(self):
        return getattr(self._own, "now", self.now)

    def resume(self, seconds=math.inf):
        self.resumed_at = self.now
        self.pause_at = self.now + seconds

    @contextlib.contextmanager
    def serving(self, model, settings=None, **options):
        with serving(model, settings, **{"threads": 1, "draft": "off"} | options) as self.server:
            self.setup = self.server.service.setup
            self.engines = self.server.service._router.engines
            yield self.server

    def send(self, prompts, **settings):
        """Pauses, and returns the connections of requests that all arrive at the same moment."""
        self.pause_at, connections, state = 0, [], self.server.state

        def taken():
            refused = state.metrics.responses.labels(429)._value.get()
            return refused + sum(len(engine.jobs) for engine in self.engines)

        for count, prompt in enumerate(prompts, round(taken()) + 1):
            body = {"prompt": prompt, "ignore_eos": True, "temperature": 0} | settings
            connections.append(self.server.send("/v1/completions", body))
            wait_until(lambda: taken() == count)  # noqa: B023
        return connections

    def answer(self, prompts, **settings):
        connections = self.send(prompts, **settings)
        self.resume()
        for connection in connections:
            with contextlib.closing(connection):
                connection.getresponse().read()
        wait_until(lambda: not self.server.state.open_requests)

    def look(self):
        """Gives the page's status, with the findings by kind and the medians of its charts."""
        status = json.loads(self.server.fetch("/ui/status").text)
        status["findings"] = {each["kind"]: SimpleNamespace(**each) for each in status["findings"]}
        for index, name in enumerate(("ttft_s", "tpot_s")):
            times = [each[index] for each in status["answers"] if each[index] is not None]
            status[name] = statistics.median(times) if times else None
        return SimpleNamespace(**status)


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(hardware, "usable_cores", lambda: 2)
    return Machine(monkeypatch)


@pytest.fixture
def observe(machine, tiny_llama):
    """Starts a server, sends it each burst of prompts in turn, and gives its status."""

    def observe(*bursts, max_tokens=1, settings=None, **options):
        with machine.serving(tiny_llama, settings, **options):
            for prompts in bursts:
                machine.answer(prompts, max_tokens=max_tokens)
            return machine.look()

    return observe


def prompts_of(count, tokens):
    return [random_tokens(tokens, seed) for seed in range(count)]


def remedy_for(status, kind):
    assert list(status.findings) == [kind], status.findings
    return status.findings[kind].remedy


def test_prompts_wait_for_the_pool(machine, observe):
    machine.megabyte_s, crowd = 0.05, prompts_of(6, 259)
    before = observe(crowd, max_tokens=40, kv_memory="512tokens")
    assert remedy_for(before, "pool") == "Raise --kv-memory." and not before.preemptions
    after = observe(crowd, max_tokens=40, kv_memory="4096tokens")
    assert "pool" not in after.findings and after.ttft_s < before.ttft_s / 4


def test_a_smaller_kv_format_eases_a_pool_that_is_sized_in_bytes(machine, observe):
    machine.megabyte_s, crowd = 0.05, prompts_of(6, 259)
    before = observe(crowd, max_tokens=40, kv_memory="384KiB")
    assert "--kv-cache q8" in remedy_for(before, "pool")
    after = observe(crowd, max_tokens=40, kv_memory="384KiB", kv_cache="q8")
    assert after.ttft_s < 0.7 * before.ttft_s


def test_a_shared_prefix_is_not_taken_for_a_full_pool(machine, observe):
    machine.row_s, common = 0.002, random_tokens(400, 99)
    crowd = [common + each for each in prompts_of(24, 64)]
    assert list(observe([common], crowd, kv_memory="1024tokens").findings) == ["queue"]


@pytest.mark.parametrize("advice", [{"kv_memory": "256KiB"}, {"kv_cache": "q8"}])
def test_answers_are_preempted(observe, advice):
    crowd, options = prompts_of(4, 16), {"max_tokens": 80, "kv_memory": "128KiB"}
    before = observe(crowd, **options)
    remedy = remedy_for(before, "preemption")
    assert "--kv-memory" in remedy and "--kv-cache q8" in remedy
    assert observe(crowd, **options | advice).preemptions < before.preemptions


def test_requests_are_turned_away(observe):
    before = observe(prompts_of(5, 8), settings={"max_queue": 2})
    assert "--max-queue" in remedy_for(before, "refusals")
    assert before.findings["refusals"].cause == "3 requests were turned away."
    after = observe(prompts_of(5, 8), settings={"max_queue": 5})
    assert list(after.findings) == ["well"] and len(after.answers) == 5


def test_requests_are_turned_away_for_their_memory(observe):
    crowd = prompts_of(12, 900)
    before = observe(crowd, settings={"request_memory_bytes": 1 << 20})
    assert "--request-memory" in before.findings["refusals"].remedy and len(before.answers) < 12
    after = observe(crowd, settings={"request_memory_bytes": 16 << 20})
    assert "refusals" not in after.findings and len(after.answers) == 12


def test_prompts_wait_behind_other_prompts(machine, observe):
    machine.row_s, crowd = 0.001, prompts_of(24, 100)
    before = observe(crowd)
    assert remedy_for(before, "queue") == "Serve them sooner with more --threads."
    after = observe(crowd, threads=2)
    assert list(after.findings) == ["well"]


def test_a_tight_target_starves_prompts(machine, observe):
    machine.megabyte_s, crowd = 0.1, [random_tokens(4, 9), *prompts_of(3, 300)]
    before = observe(crowd, max_tokens=300, tpot_target=1)
    assert "--tpot-target" in before.findings["step target"].remedy
    assert observe(crowd, max_tokens=300).ttft_s < before.ttft_s / 4


def test_long_prompts_that_differ_at_their_start(machine, observe):
    machine.row_s, common, own = 0.004, random_tokens(400, 9), prompts_of(3, 4)
    before = observe(*([each + common] for each in own))
    assert "in common first" in remedy_for(before, "long prompts")
    assert list(observe(*([common + each] for each in own)).findings) == ["well"]
    assert "more --threads" in remedy_for(before, "long prompts")
    assert list(observe(*([each + common] for each in own), threads=2).findings) == ["well"]


def test_the_prefix_cache_is_off(machine, observe):
    machine.row_s, bursts = 0.004, [prompts_of(1, 400)] * 3
    before = observe(*bursts, prefix_cache=False)
    assert remedy_for(before, "missed prefixes") == "Leave out --no-prefix-cache."
    assert list(observe(*bursts).findings) == ["well"]


@pytest.mark.parametrize("advice", [{"kv_memory": "2048tokens"}, {"disk_cache": "20GiB"}])
def test_the_pool_forgets_prefixes(machine, observe, advice, tmp_path):
    machine.row_s, bursts = 0.01, [[each] for each in prompts_of(3, 300)] * 3
    options = {"kv_memory": "320tokens", "cache_dir": tmp_path}
    remedy = remedy_for(observe(*bursts, **options), "missed prefixes")
    assert "--kv-memory" in remedy and "--disk-cache" in remedy
    if "disk_cache" in advice:  # its files are sure to be written only once a server has stopped
        observe(*bursts[:3], **options | advice)
    assert list(observe(*bursts, **options | advice).findings) == ["well"]


def test_a_crowd_is_bound_by_compute(machine, observe):
    machine.row_s, crowd = 0.012, prompts_of(12, 30)
    before = observe(crowd, max_tokens=40, threads=2)
    remedy = before.findings["compute"].remedy
    assert "--replicas" in remedy and "--threads" not in remedy  # no core is left
    after = observe(crowd, max_tokens=40, threads=2, replicas=2)
    assert after.tpot_s < 0.6 * before.tpot_s


@pytest.mark.parametrize("flag", ["--weights q4", "--draft"])
def test_reading_the_weights_bounds_a_stream(machine, observe, tiny_llama, flag):
    machine.megabyte_s, alone = 0.5, prompts_of(1, 8)
    before = observe(alone, max_tokens=60)
    assert flag in remedy_for(before, "bandwidth")
    draft = {"draft": str(tiny_llama), "draft_weights": "q8"}  # whose time is not simulated
    after = observe(alone, max_tokens=60, **draft if flag == "--draft" else {"weights": "q4"})
    assert after.tpot_s < 0.8 * before.tpot_s
    assert not any(flag in finding.remedy for finding in after.findings.values())


def test_reading_the_kv_bounds_a_stream(machine, observe):
    machine.megabyte_s, alone = 0.12, prompts_of(1, 900)
    before = observe(alone, max_tokens=8)
    assert "--kv-cache q8" in remedy_for(before, "kv size")
    assert observe(alone, max_tokens=8, kv_cache="q8").tpot_s < 0.8 * before.tpot_s


def test_clients_that_wait_and_give_up_count_after_quick_answers(machine, tiny_llama):
    with machine.serving(tiny_llama, kv_memory="1024tokens") as server:
        machine.answer(prompts_of(20, 4), max_tokens=2)
        [streaming] = machine.send(prompts_of(1, 400), max_tokens=600)
        waiting = machine.send(prompts_of(9, 700)[1:])
        assert list(machine.look().findings) == ["well"]
        machine.resume(seconds=1.5)
        wait_until(lambda: machine.now >= machine.pause_at)
        assert "8 requests are waiting" in machine.look().findings["pool"].cause
        for connection in (streaming, *waiting):
            connection.close()
        wait_until(lambda: not server.state.open_requests)
        after = machine.look()
        assert list(after.findings) == ["pool"] and len(after.answers) == 20
        assert "8 clients gave up waiting" in after.findings["pool"].cause
        machine.now += 301
        assert not machine.look().findings


def test_answers_of_one_token_have_no_tpot_as_in_the_metrics(machine, tiny_llama):
    with machine.serving(tiny_llama) as server:
        machine.answer(prompts_of(3, 8), max_tokens=1)
        assert "a token takes" not in machine.look().findings["well"].cause
        assert server.metric("tpot_seconds_count") == 0
        machine.answer(prompts_of(1, 8), max_tokens=5)
        tpot_ms = 1000 * server.metric("tpot_seconds_sum")
        assert f"a token takes {tpot_ms:.1f}" in machine.look().findings["well"].cause


def test_a_model_is_not_blamed_for_the_refusals_of_another(tiny_llama, tiny_of):
    registry = Registry([Offer("a", str(tiny_llama)), Offer("b", str(tiny_of("qwen2")))])
    with serving_registry(registry) as server:
        for name in "ab":
            server.complete("the", name, max_tokens=1)
        usual = server.state.options
        server.state.options = replace(usual, max_queue=0)
        assert server.fetch("/v1/completions", {"model": "a", "prompt": "the"}).status == 429
        server.state.options = usual
        wait_until(lambda: not server.state.open_requests)
        assert "refusals" in server.fetch("/ui/status?model=a").text
        assert "refusals" not in server.fetch("/ui/status?model=b").text


QUICK = Sample(
    "finished",
    arrived_at=0,
    queue_s=0,
    ttft_s=0.1,
    tpot_s=0.01,
    total_s=6,
    prompt_tokens=50,
    cached_tokens=0,
    output_tokens=50,
    running=1,
)
CALM = Pressure(preemptions=0, refusals=0, pool_is_full=False, batch_slowdown=1)


@pytest.mark.parametrize(
    ("sample", "pressure", "options", "remedy"),
    [
        ({"ttft_s": 5, "queue_s": 4}, {}, {"device": "cuda"}, "more GPUs, by --replicas."),
        ({"ttft_s": 5}, {}, {"device": "cuda"}, "more GPUs, by --tensor-parallel."),
        ({"tpot_s": 0.2}, {"batch_slowdown": 5}, {"device": "cuda"}, "more GPUs, by --replicas."),
        ({}, {"preemptions": 3}, {"kv_cache": "q8/turbo4"}, "--kv-cache turbo4."),
        ({}, {"preemptions": 3}, {"kv_cache": "turbo3"}, "Raise --kv-memory."),
    ],
)
def test_a_remedy_fits_the_options_in_use(machine, tiny_llama, sample, pressure, options, remedy):
    with machine.serving(tiny_llama):
        setting = replace(CALM, **pressure), machine.setup, EngineOptions(**options)
    [finding] = diagnose([replace(QUICK, **sample)], *setting)
    assert finding.remedy.endswith(remedy)
