import os
import subprocess
import sys

import pytest

FIRSTWORD = [sys.executable, "-m", "firstword"]


def require(present, what):
    """Elsewhere a test may skip for a missing program, but not in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def firstword(*arguments, stdin="", **environment):
    return subprocess.run(
        [*FIRSTWORD, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=300,
    )


def assert_short_error(done, *words):
    assert done.returncode != 0 and done.stdout == ""
    assert "Traceback" not in done.stderr
    assert all(word in done.stderr.splitlines()[-1] for word in words), done.stderr
