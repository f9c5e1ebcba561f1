"""Several models in one process share its threads and its memory."""

import gc
import os
import signal
from contextlib import ExitStack
from unittest import mock

import pytest

from firstword import LLM, ModelError, OptionError, SamplingParams, hardware
from firstword.config import EngineOptions
from firstword.worker import resources as resources_module
from firstword.worker.memory import blocks_for_one_sequence, room_for_pools
from firstword.worker.resources import Resources, resources
from firstword.worker.weights import WeightLoader
from support.checkpoints import copy_of, edit_json
from support.logits import engine_of, random_tokens

MIB, CONTEXT, STEP_ROWS = 1 << 20, 1024, 256
PARAMS = SamplingParams(seed=1, max_tokens=24, ignore_eos=True, logprobs=1)


class Machine:
    """A process in which no model is loaded, and whose system always reports `memory` as free."""

    def __init__(self):
        self.memory = 1024 * MIB

    def claimed_bytes(self):
        return self.memory - resources().unclaimed_bytes(resources().device(EngineOptions()))

    def leave_for_two(self, model, contexts):
        """Leaves two copies of the model KV for this many contexts in all. Returns its bytes."""
        with LLM(model) as llm:
            fixed = 2 * self.claimed_bytes()
            groups = engine_of(llm).scheduler.groups
        one = sum(g.block_bytes * blocks_for_one_sequence(g, CONTEXT, STEP_ROWS) for g in groups)
        self.memory = fixed + 192 * MIB + int(contexts * one / 0.8)
        return room_for_pools(self.memory - fixed)


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(resources_module, "_resources", Resources())
    monkeypatch.setattr(hardware, "available_bytes", lambda: machine.memory)
    monkeypatch.setattr(hardware, "usable_cores", lambda: 2)
    gc.disable()  # closing must give everything back without the collector's help
    yield machine
    gc.enable()


def touched_bytes(llm):
    scheduler = engine_of(llm).scheduler
    pairs = zip(scheduler.caches, scheduler.groups, strict=True)
    return sum(cache.pool.num_touched * group.block_bytes for cache, group in pairs)


def fill(llm, seed=0):
    """Runs four requests at once that share nothing, and that each take the whole context."""
    prompts = [random_tokens(CONTEXT - PARAMS.max_tokens, seed + i) for i in range(4)]
    results = llm.generate(prompts, PARAMS)
    assert [len(result.token_ids) for result in results] == [PARAMS.max_tokens] * 4
    return [result.logprobs for result in results]


@pytest.mark.parametrize(("threads", "pools"), [((None, None), 1), ((1, 1), 2), ((2, 3), 2)])
def test_models_share_threads_unless_there_are_cores_to_spare(machine, tiny_llama, threads, pools):
    with ExitStack() as stack:
        for count in threads:
            stack.enter_context(LLM(tiny_llama, threads=count))
        assert len(resources()._pools) == pools
    assert len(resources()._pools) == 0


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text", "qwen3_5_text"])
def test_two_models_stay_within_one_budget(machine, tiny_of, family):
    model = tiny_of(family)
    with LLM(model) as alone:
        expected = fill(alone)
    budget = machine.leave_for_two(model, contexts=2.5)
    with LLM(model) as first, LLM(model) as second:
        assert fill(first) == expected and fill(second) == expected
        assert 0.8 * budget < touched_bytes(first) + touched_bytes(second) <= budget


def test_a_model_that_loads_late_gets_what_the_first_has_not_touched(machine, tiny_llama):
    machine.leave_for_two(tiny_llama, contexts=5)
    with LLM(tiny_llama) as first:
        expected = fill(first)
        with LLM(tiny_llama) as second:
            assert fill(second) == expected
            fill(first, seed=10)
            assert machine.claimed_bytes() <= machine.memory - 192 * MIB


def test_closing_a_model_gives_its_share_to_the_other(machine, tiny_llama):
    budget = machine.leave_for_two(tiny_llama, contexts=2.5)
    with LLM(tiny_llama) as first, LLM(tiny_llama) as second:
        fill(first)
        expected = fill(second)
        assert touched_bytes(second) < budget / 2
        first.close()
        assert fill(second) == expected and touched_bytes(second) == budget
    assert machine.claimed_bytes() == 0


def test_a_size_that_was_asked_for_is_claimed_at_once(machine, tiny_llama):
    with LLM(tiny_llama):
        fixed = machine.claimed_bytes()
    with LLM(tiny_llama, kv_memory="600MiB") as llm:
        assert machine.claimed_bytes() == fixed + 600 * MIB and touched_bytes(llm) == 0
        with LLM(tiny_llama) as other:
            capacity = other._service.stats().totals["kv_capacity_bytes"]
            assert capacity <= room_for_pools(machine.memory - 2 * fixed - 600 * MIB)


def test_a_size_that_was_asked_for_needs_only_to_be_free(machine, tiny_llama):
    """Running a notebook's cell again opens the new model before it lets go of the old one."""
    with LLM(tiny_llama, kv_memory="600MiB"), LLM(tiny_llama, kv_memory="600MiB") as again:
        assert fill(again)
    with pytest.raises(OptionError, match="the weights leave"):
        LLM(tiny_llama, kv_memory="1100MiB")


def test_an_idle_model_with_a_long_context_leaves_half_to_another(machine, tiny_llama, tmp_path):
    long = copy_of(tiny_llama, tmp_path)
    edit_json(long / "config.json", max_position_embeddings=1 << 20)
    budget = machine.leave_for_two(tiny_llama, contexts=6)
    with LLM(long), LLM(tiny_llama) as busy:
        fill(busy)
        assert 0.45 * budget < touched_bytes(busy) < 0.55 * budget


def test_a_failed_load_leaves_no_claim(machine, tiny_llama):
    def fail(_):
        assert machine.claimed_bytes() > 600 * MIB
        raise ModelError("The file is damaged.")

    with mock.patch.object(WeightLoader, "load", fail), pytest.raises(ModelError, match="damaged"):
        LLM(tiny_llama, kv_memory="600MiB")
    assert machine.claimed_bytes() == 0


def test_a_forked_child_can_make_its_own_llm(tiny_llama):
    with LLM(tiny_llama, threads=2) as llm:
        [expected] = llm.generate("the", PARAMS)
        if (child := os.fork()) == 0:
            status = 1
            try:
                signal.alarm(60)  # it would wait for ever for the threads of its parent's pool
                with LLM(tiny_llama, threads=2) as own:
                    status = int(own.generate("the", PARAMS)[0].logprobs != expected.logprobs)
            finally:
                os._exit(status)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
        assert llm.generate("the", PARAMS)[0].logprobs == expected.logprobs
