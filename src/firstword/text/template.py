"""Chat templates. They run in helper processes, which also keeps them off the engine's GIL."""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from firstword.errors import ModelError, RequestError

MAX_CPU_S = 3.0
_MAX_HELPERS = 4
_SCRIPT = Path(__file__).with_name("renderer.py")


class _Helpers:
    """Started as they are needed, and shared by all templates."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []
        self._turns = threading.Semaphore(_MAX_HELPERS)

    def warm_up(self) -> None:
        if not self._idle:
            self._idle.append(self._start())

    def ask(self, job: bytes) -> dict[str, str]:
        with self._turns:
            helper = self._take()
            assert helper.stdin and helper.stdout
            line = b""
            try:
                with contextlib.suppress(OSError):
                    helper.stdin.write(job)
                    helper.stdin.flush()
                line = helper.stdout.readline()
            finally:
                (self._idle.append if line.endswith(b"\n") else self._stop)(helper)
        if not line.endswith(b"\n"):
            return {"error": f"it ran for more than {MAX_CPU_S:g} s, or was killed."}
        return dict(json.loads(line))

    def stop_all(self) -> None:
        while self._idle:
            self._stop(self._idle.pop())

    def _take(self) -> "subprocess.Popen[bytes]":
        with contextlib.suppress(IndexError):
            while (helper := self._idle.pop()).poll() is not None:
                self._stop(helper)
            return helper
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
            start_new_session=True,  # Ctrl-C is not for it; it ends with its input
        )

    @staticmethod
    def _stop(helper: "subprocess.Popen[bytes]") -> None:
        with contextlib.suppress(OSError), helper:
            helper.kill()


_helpers = _Helpers()
atexit.register(_helpers.stop_all)
os.register_at_fork(after_in_child=_helpers.__init__)  # type: ignore[misc]
warm_up = _helpers.warm_up


class ChatTemplate:
    def __init__(self, text: str, origin: str) -> None:
        self.text = text
        if error := self._run(None).get("error"):
            raise ModelError(
                f"The chat template of {origin} is invalid: {error} "
                "Give another with --chat-template."
            )

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, object]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            answer = self._run({**defaults, **variables, "messages": messages})
        except (TypeError, ValueError) as cause:
            raise RequestError(f"The messages must be JSON values: {cause}.", "messages") from None
        if "error" in answer:
            raise RequestError(
                f"The chat template refused these messages: {answer['error']}", "messages"
            )
        return answer["text"]

    def _run(self, variables: dict[str, Any] | None) -> dict[str, str]:
        job = {"source": self.text, "variables": variables, "seconds": MAX_CPU_S}
        return _helpers.ask(json.dumps(job).encode() + b"\n")
