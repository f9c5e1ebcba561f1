"""`python tests/cuda/emulate.py ARGS` acts as `firstword ARGS` on a machine with an emulated GPU.

The variable EMULATED_GPU may hold fields of Settings in emulator/machine.py, such as
{"gpus": 2, "capability": [12, 0], "order": "reverse"}.
"""

import sys

import emulator

from firstword.cli import main

if __name__ == "__main__":
    sys.argv[0] = "firstword"
    with emulator.emulated(**emulator.settings_from_environment()):
        main()
