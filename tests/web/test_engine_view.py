"""The view beside the chat, for servers that are loading, crowded, silent or made of replicas."""

import contextlib
import os
import signal
import threading

import pytest
from playwright.sync_api import expect

from firstword.parallel.mpi_job import MpiJob
from support.browsing import opened, say
from support.serving import serving, serving_process
from support.waiting import hook_steps, wait_until

pytestmark = pytest.mark.slow


def test_the_right_key_waits_for_the_model_to_load(browser, tiny_llama):
    may_load = threading.Event()
    with (
        serving(tiny_llama, {"api_key": "right"}, may_load) as server,
        opened(browser, server.url) as page,
    ):
        try:
            page.fill("#key", "right")
            page.keyboard.press("Enter")
            expect(page.locator("#trouble")).to_have_text("The model is still loading.")
        finally:
            may_load.set()
        expect(page.locator("#figures")).to_be_visible()
        expect(page.locator("#trouble")).to_be_empty()
        expect(page.locator("#login")).to_be_hidden()


def test_answers_of_one_token_show_no_tpot(page, stage):
    for _ in range(3):
        stage.complete("a", max_tokens=1)
    expect(page.locator("figure", has_text="TTFT")).to_contain_text("peak")
    expect(page.locator("figure", has_text="TPOT")).to_contain_text("none yet")
    assert "a token takes" not in page.locator("#findings").inner_text()


def test_clients_that_wait_for_the_pool_and_give_up(browser, tiny_llama, monkeypatch):
    with serving(tiny_llama, kv_memory="512tokens") as server, opened(browser, server.url) as page:
        may_go_on = threading.Event()
        hook_steps(monkeypatch, server.engine, lambda plan: may_go_on.wait(60))
        with contextlib.ExitStack() as clients:
            clients.callback(may_go_on.set)
            waiting = [server.send("/v1/completions", {"prompt": [5 + i] * 259}) for i in range(8)]
            expect(page.locator(".finding")).to_contain_text("8 requests are waiting")
            for connection in waiting:
                connection.close()
            wait_until(lambda: not server.state.open_requests)
        expect(page.locator(".finding")).to_contain_text("8 clients gave up waiting")
        expect(page.locator(".finding")).to_contain_text("room in the KV pool")
        expect(page.locator(".finding code").first).to_have_text("--kv-memory")


def test_a_frozen_or_killed_server_is_shown_as_silent(browser, tiny_llama):
    with serving_process(tiny_llama) as server, opened(browser, server.url) as page:
        page.clock.install()
        page.reload()
        server.complete("the", max_tokens=1)
        expect(page.locator(".finding")).to_be_visible()

        def turns_silent():
            page.clock.fast_forward(5000)
            return "No answer from the server" in page.locator("#findings").inner_text()

        server.process.send_signal(signal.SIGSTOP)
        wait_until(turns_silent)
        expect(page.locator("#figures")).to_be_hidden()
        server.process.send_signal(signal.SIGCONT)
        expect(page.locator("#figures")).to_be_visible()

        server.process.send_signal(signal.SIGSTOP)
        say(page, "Hello?")
        server.process.kill()
        expect(page.get_by_role("alert")).to_contain_text("Press Try again")
        expect(page.locator(".finding b")).to_have_text("No answer from the server")


def test_a_lost_rank_is_shown_until_the_ranks_are_back(browser, tiny_llama, monkeypatch):
    options = {"tensor_parallel": 2, "threads": 1}
    with serving(tiny_llama, **options) as server, opened(browser, server.url) as page:
        wait, may_return = MpiJob.wait_until_ready, threading.Event()
        monkeypatch.setattr(MpiJob, "wait_until_ready", lambda x: may_return.wait(60) and wait(x))
        os.kill(server.service._cluster.job.reports[1]["pid"], signal.SIGKILL)
        expect(page.locator(".finding")).to_contain_text("The ranks are restarting.")
        expect(page.locator(".finding b")).to_have_text("Not running")
        may_return.set()
        expect(page.locator(".finding")).to_have_count(0)
        expect(page.locator("#trouble")).to_be_empty()


def test_each_replica_has_a_map_of_its_own(browser, tiny_llama):
    options = {"replicas": 2, "prefill_replicas": 1, "threads": 1}
    with serving(tiny_llama, **options) as server, opened(browser, server.url) as page:
        captions = ["Replica 1. ", "Replica 2. ", "Replica 3, for prompts. "]
        expect(page.locator("#maps small")).to_contain_text(captions)
        server.complete([5] * 100, max_tokens=2)
        expect(page.locator("#maps canvas[aria-label*=' 6 cached']")).to_have_count(2)
