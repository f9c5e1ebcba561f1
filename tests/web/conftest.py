import contextlib
import shutil
import threading
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from support.acting import MARKERS, save_byte_actor, saying
from support.browsing import opened
from support.commands import require
from support.serving import serving
from support.waiting import hook_steps, wait_until

expect.set_options(timeout=30_000)

# It names <think>, so that the server takes the model for one that reasons.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.fixture(scope="module")
def browser():
    require(program := shutil.which("chromium"), "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    """Serves a scripted model with one token a byte."""
    folder = tmp_path_factory.mktemp("stage")
    (folder / "template").write_text(TEMPLATE)
    model = save_byte_actor(folder / "model", MARKERS)
    options = {"chat_template": folder / "template", "max_context": 2048, "draft": "off"}
    with serving(model, threads=1, **options) as endpoint:
        yield endpoint


@pytest.fixture
def actor(stage, monkeypatch):
    """`says` sets the stage's answers, which pause after `first` tokens until it `goes_on`."""
    script, permits = contextlib.ExitStack(), threading.Semaphore(0)

    def wait_for_a_permit(plan):
        assert permits.acquire(timeout=60)

    def goes_on(tokens=10_000):
        permits.release(tokens)

    def says(text, first=10_000):
        script.close()
        script.enter_context(saying(stage.service.tokenizer, text))
        goes_on(first)

    wait_until(lambda: not stage.engine.is_busy)  # with an answer that an earlier test left
    hook_steps(monkeypatch, stage.engine, wait_for_a_permit)
    with script:
        yield SimpleNamespace(says=says, goes_on=goes_on)
        goes_on()


@pytest.fixture
def page(browser, stage):
    with opened(browser, stage.url) as page:
        expect(page.locator("#figures")).to_be_visible()
        yield page
