"""Submissions and statistics, which the library, the server and batches all rely on."""

import asyncio
import contextlib
import gc
import json
import threading
import weakref
from dataclasses import replace
from unittest import mock

import pytest

from firstword import AsyncLLM, EngineError, RequestError, SamplingParams
from firstword.batch.requests import RowReader
from firstword.batch.rows import read_rows
from firstword.batch.runner import BatchRun
from firstword.config import EngineOptions
from firstword.sampling.sampler import Sampler
from firstword.service import drafting
from firstword.service.service import Service
from support.checkpoints import save_tiny
from support.logits import random_tokens
from support.waiting import hook_steps, wait_until

ENDLESS = SamplingParams(max_tokens=8000, ignore_eos=True)
SEEDED = SamplingParams(seed=1, max_tokens=6, ignore_eos=True, n=2)


def opened(model, **options):
    return contextlib.closing(Service(str(model), options))


@pytest.fixture
def service(tiny_llama):
    with opened(tiny_llama) as service:
        yield service


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


@contextlib.contextmanager
def aborting(service, count):
    """Checks that the block makes the engine drop this many jobs, and leaves nothing running."""
    before = service.stats().totals["aborted"]
    yield
    wait_until(lambda: service.stats().totals["aborted"] == before + count)
    wait_until(lambda: service.stats().totals["kv_used_bytes"] == 0)
    totals = service.stats().totals
    assert totals["running"] == totals["waiting"] == 0


@pytest.mark.parametrize("streamed", [False, True])
def test_for_and_async_for_give_the_same_pieces(service, streamed):
    prompts = ["the", [5, 6, 7]]

    async def read():
        with await service.submit_async(prompts, SEEDED, streamed=streamed) as submission:
            return [piece async for piece in submission]

    results = service.submit(service.prepare(prompts, SEEDED)).results()
    assert [result.choice for result in results] == [0, 1, 2, 3]
    with service.submit(service.prepare(prompts, SEEDED), streamed=streamed) as submission:
        blocking = list(submission)
    for pieces in (blocking, asyncio.run(read())):
        for result in results:
            *earlier, last = own = [piece for piece in pieces if piece.choice == result.choice]
            assert len(own) == (SEEDED.max_tokens if streamed else 1)
            assert "".join(own) == last.result.text == result.text
            assert [token for piece in own for token in piece.token_ids] == result.token_ids
            assert not any(piece.result for piece in earlier)


@pytest.fixture
def second_choice_fails(monkeypatch):
    next_draw = Sampler.next_draw

    def faulty(self):
        if self._choice == 1:
            raise EngineError("Broken.")
        return next_draw(self)

    monkeypatch.setattr(Sampler, "next_draw", faulty)


def test_an_error_in_one_choice_aborts_the_others(smol, second_choice_fails):
    with aborting(smol._service, 2), pytest.raises(EngineError, match="Broken"):
        smol.generate("Hi", replace(ENDLESS, n=3))


def test_an_error_in_a_batch_costs_only_its_row(smol, second_choice_fails, tmp_path):
    rows = [{"id": 1, "prompt": "Hi", "n": 3}, {"id": 2, "prompt": "Ho", "max_tokens": 2}]
    batch = BatchRun(smol._service, tmp_path / "out", RowReader(ENDLESS))
    with aborting(smol._service, 2):
        batch.run(list(read_rows("\n".join(map(json.dumps, rows)))), lambda: None)
    failed, answered = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert failed["error"] == "Broken." and "error" not in answered


def test_a_submission_that_has_failed_or_is_closed_raises_every_time(service, second_choice_fails):
    failed = service.submit(service.prepare("the", SEEDED))
    closed = service.submit(service.prepare("the", replace(ENDLESS, n=1, seed=1)))
    closed.close()
    for submission, words in [(failed, "Broken"), (closed, "closed")] * 2:
        with pytest.raises(EngineError, match=words):
            list(submission)
        with pytest.raises(EngineError, match=words):
            asyncio.run(submission.results_async())


def test_a_reader_that_has_fallen_behind_lets_other_tasks_run(service):
    async def turns_of_others(submission):
        turns = []
        async for _ in submission:
            asyncio.get_running_loop().call_soon(turns.append, None)
        return len(turns)

    done = threading.Event()
    submission = service.submit(service.prepare("the", SEEDED), streamed=True, on_done=done.set)
    assert done.wait(60)
    assert asyncio.run(turns_of_others(submission)) == 2 * SEEDED.max_tokens - 1


def test_prompts_that_share_their_settings_still_draw_their_own_seeds(service):
    params = SamplingParams(max_tokens=20, ignore_eos=True, repetition_penalty=1.2, temperature=2)
    requests = service.prepare(["the"] * 2, params)
    results = service.submit(requests).results()
    assert results[0].token_ids != results[1].token_ids
    for request, result in zip(requests, results, strict=True):
        [alone] = service.submit(service.prepare("the", request.params)).results()
        assert alone.token_ids == result.token_ids


@contextlib.contextmanager
def held_in_preparation(service):
    """Gives an event that is set once a request is held. It goes on when the block ends."""
    began, may_end, prepare = threading.Event(), threading.Event(), service.prepare

    def held(*arguments):
        requests = prepare(*arguments)
        began.set()
        assert may_end.wait(60)
        return requests

    with mock.patch.object(service, "prepare", held):
        try:
            yield began
        finally:
            may_end.set()


def test_a_request_cancelled_while_it_is_prepared_leaves_no_job(smol):
    async def cancel(began):
        task = asyncio.create_task(smol._service.submit_async("Hi", ENDLESS))
        assert await asyncio.to_thread(began.wait, 60)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    with aborting(smol._service, 1), held_in_preparation(smol._service) as began:
        asyncio.run(cancel(began))


@pytest.mark.parametrize("way", ["results", "for", "async for", "close"])
def test_a_finished_submission_is_freed_at_once(service, no_cycle_collector, way):
    async def read(submission):
        return [piece async for piece in submission]

    submission = service.submit(service.prepare("the", SEEDED), streamed=True)
    match way:
        case "results":
            submission.results()
        case "for":
            list(submission)
        case "async for":
            asyncio.run(read(submission))
        case "close":
            submission.close()
    # Every job refers to its submission, so the jobs are gone if it is.
    submission = weakref.ref(submission)
    wait_until(lambda: submission() is None, seconds=10)


def test_a_refused_prompt_is_freed_at_once(service, no_cycle_collector):
    class Tokens(list):
        """Unlike a list, it can be referred to weakly."""

    async def refused():
        prompt = Tokens([5] * 2000)
        with pytest.raises(RequestError, match="2000 tokens"):
            await service.submit_async(prompt, None)
        return weakref.ref(prompt)

    prompt = asyncio.run(refused())
    wait_until(lambda: prompt() is None, seconds=10)


def test_closing_ends_every_thread(tiny_llama, tmp_path):
    async def use(llm):
        await llm.generate("the", SEEDED)
        await llm.generate("the", SamplingParams(regex="a+", max_tokens=2))
        with pytest.raises(RequestError, match="maximum context"):
            await llm.generate("a" * 60_000)

    before = set(threading.enumerate())
    llm = AsyncLLM(tiny_llama, cache_dir=tmp_path, disk_cache="1MiB")
    asyncio.run(use(llm))
    started = set(threading.enumerate()) - before
    kinds = {"prepare", "prepare-grammar", "grammar", "tokenize", "engine"}
    kinds |= {"disk-read", "disk-write"}
    assert kinds <= {t.name.removeprefix("firstword-").partition("_")[0] for t in started}
    llm.close()
    wait_until(lambda: not any(thread.is_alive() for thread in started))


def test_closing_fails_a_request_that_is_being_prepared(service):
    async def main():
        with held_in_preparation(service) as began:
            task = asyncio.create_task(service.submit_async("the", None))
            assert await asyncio.to_thread(began.wait, 60)
            service.close()
        await task

    with pytest.raises(EngineError, match="shut down"):
        asyncio.run(main())


def test_closing_fails_a_request_that_has_just_found_room(service, monkeypatch):
    hand_over = service._quick_threads.submit

    def too_late(work):
        service.close()
        return hand_over(work)

    monkeypatch.setattr(service._quick_threads, "submit", too_late)
    with pytest.raises(EngineError, match="shut down"):
        asyncio.run(service.submit_async("the", None))


@pytest.mark.parametrize(("family", "kind"), [("gemma3_text", "window"), ("qwen3_5_text", "state")])
def test_statistics_cover_every_cache_group(tiny_of, family, kind, monkeypatch):
    with opened(tiny_of(family), kv_memory="512tokens", draft="off") as service:
        full, other = groups = service.setup.groups
        assert (full.kind, other.kind) == ("full", kind)
        seen = []
        hook_steps(monkeypatch, service._router.engine, lambda plan: seen.append(service.stats()))
        service.submit(service.prepare(random_tokens(35), replace(SEEDED, n=1))).results()
        busy, idle = seen[-1].totals, service.stats().totals
        [blocks] = service.stats().block_maps(cells=32)

    # The 40 positions take three blocks of KV, two of them whole, and one recurrent state.
    used = 3 * full.block_bytes + (3 if kind == "window" else 1) * other.block_bytes
    capacity = sum(group.num_blocks * group.block_bytes for group in groups)
    assert (busy["running"], seen[-1].largest_batch, busy["kv_used_bytes"]) == (1, 1, used)
    assert (busy["kv_capacity_bytes"], busy["kv_usage"]) == (capacity, used / capacity)
    assert (idle["running"], idle["kv_used_bytes"], idle["computed_tokens"]) == (0, 0, 40)
    assert idle["kv_cached_bytes"] >= 2 * full.block_bytes + other.block_bytes
    assert sorted(blocks.cells) == ["c"] * 2 + ["f"] * 30


@pytest.mark.parametrize("value_heads", [2, 10, 18])
def test_recurrent_states_leave_a_draft_model_its_share_of_kv(tiny_llama, tmp_path, value_heads):
    sizes = {"linear_key_head_dim": 256, "linear_value_head_dim": 256}
    sizes |= {"linear_num_value_heads": value_heads, "max_position_embeddings": 1 << 20}
    draft = save_tiny("qwen3_5_text", tmp_path, **sizes)
    options = EngineOptions.resolve({"draft": draft, "kv_memory": "160MiB"})
    with mock.patch.object(drafting, "open_model", wraps=drafting.open_model) as open_model:
        _, [drafter] = drafting.open_with_drafters(str(tiny_llama), options)
    assert open_model.call_count == 2  # each model is opened once
    kv, states = drafter._runner.groups
    assert (kv.num_blocks, states.num_blocks) == ((20 << 20) // kv.block_bytes, 2)
