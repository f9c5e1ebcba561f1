"""Python runs this as it starts, if this folder is on PYTHONPATH. So MPI ranks are emulated too."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

import emulator

emulation = emulator.emulated(**emulator.settings_from_environment())
emulation.__enter__()
