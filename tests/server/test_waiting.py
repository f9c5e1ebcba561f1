"""What a client can see of, and do about, its wait for the first token."""

import openai
import pytest

from support.logits import random_tokens
from support.serving import serving
from support.waiting import wait_until


@pytest.fixture(scope="module")
def server(tiny_llama):
    with serving(tiny_llama, {"max_queue": 2}) as server:
        yield server


@pytest.mark.parametrize("route", ["complete", "chat"])
def test_return_progress_reports_a_long_prefill_and_changes_no_answer(server, route):
    def stream(salt, **fields):
        extra = {"cache_salt": salt, **fields}
        settings = {"stream": True, "seed": 1, "max_tokens": 8, "extra_body": extra}
        return [chunk.to_dict() for chunk in getattr(server, route)("abc " * 200, **settings)]

    chunks, plain = stream("with", return_progress=True), stream("without")
    reports = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    assert [report["processed"] for report in reports] == [256, 512, 768]
    assert all(report["total"] > 800 and report["cache"] == 0 for report in reports)
    assert sorted(times := [report["time_ms"] for report in reports]) == times
    others = [chunk["choices"] for chunk in chunks if "prompt_progress" not in chunk]
    assert others == [chunk["choices"] for chunk in plain]
    assert not any("prompt_progress" in chunk for chunk in plain)


def test_a_request_of_many_prompts_does_not_fill_the_queue(server):
    body = {"prompt": [[5, 6]] * 2000, "max_tokens": 900, "ignore_eos": True, "stream": True}
    many = server.send("/v1/completions", body)
    wait_until(lambda: len(server.engine.scheduler.waiting) > 1000)
    assert server.complete(random_tokens(16), max_tokens=2).usage.completion_tokens
    assert len(server.engine.scheduler.waiting) > 1000
    many.close()
    wait_until(lambda: not server.engine.jobs)


def test_priority_reaches_the_scheduler_and_is_checked(server):
    body = {"prompt": "a", "max_tokens": 900, "n": 64, "ignore_eos": True, "priority": -3}
    connection = server.send("/v1/completions", body)
    wait_until(lambda: [s.priority for s in server.engine.scheduler.running[:1]] == [-3])
    connection.close()
    with pytest.raises(openai.BadRequestError, match="priority"):
        server.complete("a", extra_body={"priority": 2**40})
