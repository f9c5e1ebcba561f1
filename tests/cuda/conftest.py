import sys
from pathlib import Path

# This folder cannot be a package, because NVIDIA's bindings are also in one named `cuda`.
sys.path.append(str(Path(__file__).parent))
