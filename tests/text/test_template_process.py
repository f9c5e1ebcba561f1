"""A fault of the process that renders chat templates is not blamed on the request."""

import signal
import threading

import pytest

from firstword import EngineError
from firstword.text import template

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def frozen(monkeypatch):
    """A template, and the frozen process that its next rendering will get."""
    monkeypatch.setattr(template, "_renderers", pool := template._RendererPool())
    echo = template.ChatTemplate("{{ messages[0].content }}", "a test")
    [process] = pool._idle
    process.send_signal(signal.SIGSTOP)
    yield echo, process
    pool.stop_all()


def test_a_renderer_that_is_killed_at_work_is_replaced(frozen):
    echo, process = frozen
    threading.Timer(0.1, process.kill).start()
    assert echo.render(MESSAGES, {}) == "Hi"


@pytest.mark.slow
def test_a_renderer_that_is_frozen_is_replaced_at_the_deadline(frozen, monkeypatch):
    echo, process = frozen
    monkeypatch.setattr(template, "_DEADLINE_S", 4)
    assert echo.render(MESSAGES, {}) == "Hi" and process.returncode == -signal.SIGKILL


def test_a_second_failure_is_the_engine_s_error(frozen, monkeypatch):
    monkeypatch.setattr(template, "_DEADLINE_S", 0)
    with pytest.raises(EngineError, match="killed or froze"):
        frozen[0].render(MESSAGES, {})
