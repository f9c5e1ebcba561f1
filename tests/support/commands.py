import os
import subprocess
import sys

FIRSTWORD = [sys.executable, "-m", "firstword"]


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
