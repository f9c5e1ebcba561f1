"""When an event loop is told of new tokens, between one step and the next."""

import asyncio

import pytest

from firstword import AsyncLLM, SamplingParams
from firstword.devices.cpu.runner import CpuRunner
from firstword.service.submission import LoopWaker


@pytest.mark.parametrize(
    ("in_background", "order"),
    [
        (False, "start finish wake start finish wake start finish wake"),
        (True, "start finish start wake finish start wake finish wake"),
    ],
)
def test_a_gpu_gets_its_next_step_before_readers_wake(
    tiny_llama, monkeypatch, in_background, order
):
    events, wake = [], LoopWaker.wake

    def start(runner, plan):
        events.append("start")
        return lambda: events.append("finish") or runner.run(plan)

    def logged_wake(waker):
        if events.count("wake") < events.count("finish"):
            events.append("wake")
        wake(waker)

    monkeypatch.setattr(CpuRunner, "works_in_background", in_background)
    monkeypatch.setattr(CpuRunner, "start", start)
    monkeypatch.setattr(LoopWaker, "wake", logged_wake)

    async def stream():
        async with AsyncLLM(tiny_llama, draft="off") as llm:
            params = SamplingParams(max_tokens=3, ignore_eos=True)
            return [piece async for piece in llm.stream([3, 4], params)]

    assert len(asyncio.run(stream())) == 3
    assert events == order.split()
