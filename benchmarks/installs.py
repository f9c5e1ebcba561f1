"""Installs a wheel, an sdist and a git URL afresh, and runs and serves a model with each.

python benchmarks/installs.py python3.11 python3.12 python3.14

The first Python of 3.12 or newer builds the stable-ABI wheel, which the later ones reuse.
"""

import json
import os
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from harness import hub_id, output_of, server

ROOT = Path(__file__).resolve().parent.parent
QUESTION = "What is the capital of France?"


def new_environment(python: str, folder: Path, *packages: object) -> Path:
    output_of([python, "-m", "venv", folder])
    output_of([folder / "bin/pip", "install", "--no-cache-dir", *packages])
    return folder / "bin"


def try_it(programs: Path) -> str:
    if (
        subprocess.run([programs / "python", "-c", "import torch"], capture_output=True).returncode
        == 0
    ):
        sys.exit("PyTorch came with it.")
    model = hub_id("135M")
    printed = output_of(
        [programs / "firstword", "run", model, QUESTION, "--temperature", 0]
    ).strip()
    body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with server([programs / "firstword", "serve", model]) as url:
        reply = json.load(opener.open(f"{url}/v1/chat/completions", json.dumps(body).encode()))
        opener.open(f"{url}/ui/page.js")
    if reply["choices"][0]["message"]["content"].strip() != printed:
        sys.exit(f"run and serve differ: {printed!r}, {reply}")
    return printed


def main() -> None:
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as name:
        os.chdir(work := Path(name))
        output_of(["git", "clone", ROOT, "source"])
        for index, python in enumerate(sys.argv[1:]):
            version = output_of([python, "--version"]).split()[1]
            tag = "cp311-cp311" if version.startswith("3.11.") else "cp312-abi3"
            if not list(work.glob(f"dist/*{tag}*.whl")):
                tools = new_environment(python, work / f"tools{index}", "build")
                output_of([tools / "python", "-m", "build", "--outdir", "dist", "source"])
            [wheel], [sdist] = work.glob(f"dist/*{tag}*.whl"), work.glob("dist/*.tar.gz")
            sources = [wheel, sdist, f"git+file://{work}/source"]
            for number, source in enumerate(sources[: 3 if index in (0, len(sys.argv) - 2) else 1]):
                programs = new_environment(python, work / f"venv{index}-{number}", source)
                print(version, str(source).replace(name, ""), repr(try_it(programs)), flush=True)


if __name__ == "__main__":
    main()
