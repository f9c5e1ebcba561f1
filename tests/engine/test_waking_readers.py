"""When an event loop is told of new tokens, between one step and the next."""

import asyncio

import pytest

from firstword import AsyncLLM, SamplingParams
from firstword.devices.cpu.runner import CpuRunner
from firstword.service.submission import LoopWaker


@pytest.mark.parametrize(
    ("threads", "order"),
    [
        (1, "start finish wake start finish wake start finish wake"),
        (2, "start finish start wake finish start wake finish wake"),
    ],
)
def test_a_step_in_the_background_starts_before_readers_wake(
    tiny_llama, monkeypatch, threads, order
):
    events, wake = [], LoopWaker.wake

    def start(runner, plan):
        events.append("start")
        return lambda: events.append("finish") or runner.run(plan)

    def logged_wake(waker):
        if events.count("wake") < events.count("finish"):
            events.append("wake")
        wake(waker)

    monkeypatch.setattr(CpuRunner, "start", start)
    monkeypatch.setattr(LoopWaker, "wake", logged_wake)

    async def stream():
        async with AsyncLLM(tiny_llama, draft="off", threads=threads) as llm:
            params = SamplingParams(max_tokens=3, ignore_eos=True)
            return [piece async for piece in llm.stream([3, 4], params)]

    assert len(asyncio.run(stream())) == 3
    assert events == order.split()
