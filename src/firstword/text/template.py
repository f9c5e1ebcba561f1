"""Renders chat templates in child processes, which bounds them and keeps them off the GIL."""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from firstword.errors import EngineError, ModelError, RequestError

MAX_CPU_S = 3.0
_DEADLINE_S = 20.0  # by the clock, for a process that is frozen and so uses no CPU time
_MAX_RENDERERS = 4
_TOO_SLOW = f"it ran for more than {MAX_CPU_S:g} s."
_PROBE = "probe_a1b"
_SCRIPT = Path(__file__).with_name("renderer.py")


class TemplateTimeoutError(RequestError):
    """The template ran out of time, so it has neither taken nor refused the messages."""


class _RendererPool:
    """The processes that run renderer.py. They start on demand, and all templates share them."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []
        self._slots = threading.Semaphore(_MAX_RENDERERS)

    def warm_up(self) -> None:
        if not self._idle:
            self._idle.append(self._start())

    def ask(self, job: bytes) -> dict[str, str]:
        """Sends one line of JSON to a process, and returns its `text` or its `error`."""
        with self._slots:
            line, was_too_slow = self._exchange(self._take(), job)
            if not line and not was_too_slow:  # the fault lay with the process, not the template
                line, was_too_slow = self._exchange(self._start(), job)
        if was_too_slow:
            return {"error": _TOO_SLOW}
        if not line:
            raise EngineError("The process that renders chat templates was killed or froze.")
        return dict(json.loads(line))

    def _exchange(self, process: "subprocess.Popen[bytes]", job: bytes) -> tuple[bytes, bool]:
        """Gives the answer, which is empty if there was none, and whether its CPU time ran out."""
        assert process.stdin and process.stdout
        line, deadline = b"", threading.Timer(_DEADLINE_S, process.kill)
        deadline.daemon = True
        deadline.start()
        try:
            with contextlib.suppress(OSError):
                process.stdin.write(job)
                process.stdin.flush()
            line = process.stdout.readline()
        finally:
            deadline.cancel()
            if line.endswith(b"\n"):
                self._idle.append(process)
            else:
                line = b""
                self._stop(process)
        return line, process.returncode == -signal.SIGPROF

    def stop_all(self) -> None:
        while self._idle:
            self._stop(self._idle.pop())

    def _take(self) -> "subprocess.Popen[bytes]":
        """Returns an idle process that is still alive, or a new one."""
        with contextlib.suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                self._stop(process)
            return process
        return self._start()

    @staticmethod
    def _start() -> "subprocess.Popen[bytes]":
        folders = os.pathsep.join(path for path in sys.path if path)
        return subprocess.Popen(
            [sys.executable, "-S", "-P", _SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": folders},
            start_new_session=True,  # Ctrl-C must not reach it; it exits when its input closes
        )

    @staticmethod
    def _stop(process: "subprocess.Popen[bytes]") -> None:
        with contextlib.suppress(OSError), process:
            process.kill()


_renderers = _RendererPool()
atexit.register(_renderers.stop_all)
os.register_at_fork(after_in_child=_renderers.__init__)  # type: ignore[misc]
warm_up = _renderers.warm_up


class ChatTemplate:
    """A Jinja chat template. Creating one checks that it compiles."""

    def __init__(self, text: str, origin: str) -> None:
        self.text = text
        if error := self._run(None).get("error"):
            raise ModelError(
                f"The chat template of {origin} is invalid: {error} "
                "Give another with --chat-template."
            )

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, object]) -> str:
        if self._needs_parts:
            messages = [m | {"content": _as_parts(m.get("content", ""))} for m in messages]
        return self._render(messages, variables)

    @cached_property
    def prompt_with_an_image(self) -> str:
        """The prompt for a message with an image part, which is empty if the template refuses."""
        return self._try([{"type": "image"}, *_as_parts(_PROBE)])

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether the template drops content that is a plain string, as SmolVLM's does."""
        if "image" not in self.text or _PROBE in self._try(_PROBE):
            return False
        return _PROBE in self.prompt_with_an_image

    def _try(self, content: object) -> str:
        try:
            return self._render([{"role": "user", "content": content}], {})
        except TemplateTimeoutError:  # a timeout is no refusal, and must not be cached as one
            raise
        except RequestError:
            return ""

    def _render(self, messages: list[dict[str, Any]], variables: Mapping[str, object]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            answer = self._run({**defaults, **variables, "messages": messages})
        except (TypeError, ValueError) as cause:
            raise RequestError(f"The messages must be JSON values: {cause}.", "messages") from None
        if "error" in answer:
            kind = TemplateTimeoutError if answer["error"] == _TOO_SLOW else RequestError
            raise kind(f"The chat template refused these messages: {answer['error']}", "messages")
        return answer["text"]

    def _run(self, variables: dict[str, Any] | None) -> dict[str, str]:
        job = {"source": self.text, "variables": variables, "seconds": MAX_CPU_S}
        return _renderers.ask(json.dumps(job).encode() + b"\n")


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
