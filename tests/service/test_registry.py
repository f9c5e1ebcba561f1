"""Models load when they are needed, and make way for each other."""

import contextlib
import gc
import os
import threading
import time
from pathlib import Path

import pytest

from firstword import LLM, EngineError, SamplingParams, hardware
from firstword.errors import QueueFullError
from firstword.service.offers import Offer
from firstword.service.registry import Registry
from firstword.worker import resources
from support.checkpoints import copy_of, edit_json
from support.waiting import wait_until

GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=0)


@pytest.fixture
def registry_of(monkeypatch):
    """Makes registries with memory for two tiny models, each of which claims about 66 MiB."""
    monkeypatch.setattr(resources, "_resources", resources.Resources())
    monkeypatch.setattr(hardware, "available_bytes", lambda: (192 + 160) << 20)
    with contextlib.ExitStack() as stack:

        def make(**models):
            registry = Registry([Offer(name, str(model)) for name, model in models.items()])
            stack.callback(registry.close)
            registry.start()
            return registry

        yield make


@contextlib.contextmanager
def using(registry, index):
    lease = registry.acquire(registry.entries[index])
    try:
        yield lease.service.result(60)
    finally:
        registry.release(lease)


def answer(registry, index):
    with using(registry, index) as service:
        return service.submit(service.prepare("the", GREEDY)).results()[0].logprobs


def loaded(registry):
    return "".join(entry.offer.name for entry in registry.entries if entry.service)


def test_the_model_that_was_used_longest_ago_makes_way(registry_of, tiny_llama):
    registry = registry_of(a=tiny_llama, b=tiny_llama, c=tiny_llama)
    assert loaded(registry) == ""
    for index, expected in [(0, "a"), (1, "ab"), (0, "ab"), (2, "ac"), (1, "bc")]:
        answer(registry, index)
        assert loaded(registry) == expected


def test_a_busy_model_stays_and_a_waiting_one_is_not_starved(registry_of, tiny_llama):
    registry = registry_of(a=tiny_llama, b=tiny_llama, c=tiny_llama)
    a, _, c = registry.entries
    with using(registry, 1):
        with using(registry, 0), using(registry, 1):  # so `a` was used longest ago
            for_c = registry.acquire(c)
            wait_until(lambda: a.is_draining)
            late = registry.acquire(a)
            with pytest.raises(QueueFullError):
                registry.acquire(c, max_queue=1)
            assert loaded(registry) == "ab" and not for_c.service.done() and not late.service.done()
        for_c.service.result(60)
        assert loaded(registry) == "bc"
    late.service.result(60)
    assert loaded(registry) == "ac"


def test_nothing_is_unloaded_for_a_client_that_has_left(registry_of, tiny_llama):
    registry = registry_of(a=tiny_llama, b=tiny_llama, c=tiny_llama)
    with using(registry, 0), using(registry, 1):
        lease = registry.acquire(registry.entries[2])
        wait_until(lambda: registry.entries[0].is_draining)
        registry.release(lease)
        answer(registry, 0)
    assert loaded(registry) == "ab"


def test_a_model_that_fails_costs_only_its_own_requests(registry_of, tiny_llama, tmp_path):
    broken = copy_of(tiny_llama, tmp_path)
    registry = registry_of(a=tiny_llama, b=tiny_llama, c=broken, d=tmp_path / "absent")
    expected = answer(registry, 0), answer(registry, 1)
    (broken / "model.safetensors").rename(broken / "away")
    for index, words in [(2, "c failed to load.*model.safetensors"), (3, "d failed.*no file")]:
        with pytest.raises(EngineError, match=words):
            answer(registry, index)
    assert loaded(registry) == "ab"
    (broken / "away").rename(broken / "model.safetensors")
    assert (answer(registry, 2), answer(registry, 1)) == expected
    with pytest.raises(EngineError, match="None of the models"):
        registry_of(a=tmp_path / "absent", b=tmp_path / "absent")


def test_a_model_whose_engine_has_stopped_is_loaded_again(registry_of, tiny_llama, tiny_of):
    registry = registry_of(a=tiny_llama, b=tiny_of("qwen2"))
    expected = answer(registry, 0)
    registry.entries[0].service._router.close()
    assert answer(registry, 0) == expected and registry.entries[0].loads == 2


def test_keep_alive_counts_from_the_end_of_the_last_request(registry_of, tiny_llama):
    registry = registry_of(a=tiny_llama, b=tiny_llama)
    with using(registry, 0):
        registry.keep_alive(registry.entries[0], 0)
        answer(registry, 1)
        assert loaded(registry) == "ab"
    wait_until(lambda: loaded(registry) == "b")


def test_a_context_limit_does_not_depend_on_the_other_models(registry_of, tiny_llama, tmp_path):
    long = copy_of(tiny_llama, tmp_path)
    edit_json(long / "config.json", max_position_embeddings=1 << 20)
    limits = []
    for order in ([0], [1, 0]):
        registry = registry_of(a=long, b=tiny_llama)
        for index in order:
            answer(registry, index)
        limits.append(registry.entries[0].service.setup.max_context)
        registry.close()
    with LLM(long) as alone:
        assert (
            limits[0] == limits[1] == pytest.approx(alone._service.setup.max_context / 3, rel=0.01)
        )


@pytest.mark.slow
def test_a_hundred_loads_leak_nothing(registry_of, tiny_llama, tiny_of, embedder_of):
    registry = registry_of(a=tiny_llama, b=tiny_of("qwen3_5_text"), c=embedder_of("bert"))

    def cycle(loads):
        for index in range(loads):
            with using(registry, index % 3) as service:
                if index % 3 == 2:
                    service.embed(["the"]).result()
                else:
                    params = SamplingParams(regex="[a-z]+", max_tokens=2)
                    service.submit(
                        service.prepare([{"role": "user", "content": "a"}], params)
                    ).results()
            del service
        time.sleep(0.5)  # threads that were told to end do so in their own time
        gc.collect()
        hardware.return_freed_memory()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), pages * 4096

    gc.freeze()  # or each unload would spend its time on what other tests have left
    try:
        threads, descriptors, resident = cycle(12)
        after = cycle(102)
    finally:
        gc.unfreeze()
    assert sum(entry.loads for entry in registry.entries) == 114
    assert after[0] <= threads and after[1] <= descriptors, threading.enumerate()
    assert after[2] - resident < 8 << 20
    assert len(resources.resources()._claims) == 2


def test_a_shared_context_only_lowers_limits(tiny_llama):
    def limit(asked):
        offer = Offer("a", str(tiny_llama), {"max_context": asked}, shares_context=True)
        return offer.options_to_load()["max_context"]

    assert limit(64) == 64 < limit(10**7) == Offer("a", str(tiny_llama)).read_facts().max_context


def test_a_drained_model_answers_again_once_another_has_made_room(registry_of, tiny_llama):
    registry = registry_of(a=tiny_llama, b=tiny_llama, c=tiny_llama)
    a, _, c = registry.entries
    may_finish, open_offer = threading.Event(), registry._open
    with using(registry, 0):
        with using(registry, 1):
            registry._open = lambda offer: (open_offer(offer), may_finish.wait(60))[0]
            for_c = registry.acquire(c)
            wait_until(lambda: a.is_draining)
        assert answer(registry, 0) and not for_c.service.done()
        may_finish.set()
        for_c.service.result(60)
