import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("name", "minutes"), [("soak", "1"), ("soak_team", "0.3")])
def test_the_start_of_a_soak(name, minutes):
    script = Path(__file__).parents[2] / f"benchmarks/{name}.py"
    done = subprocess.run(
        [sys.executable, script, "--minutes", minutes], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
