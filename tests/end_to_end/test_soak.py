import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_a_minute_of_the_soak():
    script = Path(__file__).parents[2] / "benchmarks/soak.py"
    done = subprocess.run(
        [sys.executable, script, "--minutes", "1"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
