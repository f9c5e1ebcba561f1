"""Installs a wheel, an sdist and a git URL afresh, with and without the extras, and tries each.

python benchmarks/installs.py python3.11 python3.12 python3.14

The first Python installs the sdist and the git URL. The second builds the wheel, and it and the
later ones install it. What is installed is the last commit, not the working tree.
"""

import json
import os
import sys
import tempfile
import urllib.request
from pathlib import Path

from harness import hub_id, json_of, output_of, print_header, print_row, server

ROOT = Path(__file__).resolve().parent.parent
QUESTION = "What is the capital of France?"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
EXTRAS = "[cluster,cuda,plot]"
MAX_BASE_MB = 250


def install(python: str, folder: Path, requirement: str) -> Path:
    """Makes a new environment, and returns the folder of its programs."""
    output_of([python, "-m", "venv", "--clear", folder])
    # The cache starts empty. It saves compiling a source again when the extras are added.
    output_of([folder / "bin/pip", "install", "--cache-dir", "pip-cache", requirement])
    return folder / "bin"


def answer(programs: Path, *flags: object) -> str:
    command = [programs / "firstword", "run", hub_id("135M"), QUESTION, "--temperature", 0, *flags]
    return output_of(command).strip()


def try_commands(programs: Path) -> tuple[str, list[float]]:
    """Returns the answer that `run` and `serve` agree on, and the vector that `embed` gives."""
    if list(programs.parent.glob("lib/*/site-packages/torch")):
        sys.exit("PyTorch came with it.")
    printed = answer(programs)
    body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with server([programs / "firstword", "serve", hub_id("135M")]) as url:
        reply = json.load(opener.open(f"{url}/v1/chat/completions", json.dumps(body).encode()))
        opener.open(f"{url}/ui/page.js")
    if reply["choices"][0]["message"]["content"].strip() != printed:
        sys.exit(f"run and serve differ: {printed!r}, {reply}")
    embedded = json_of([programs / "firstword", "embed", ENCODER, QUESTION, "--json"])
    return printed, embedded["embeddings"][0]


def try_extras(programs: Path, expected: str) -> None:
    output_of([programs / "python", "-c", "import matplotlib, cuda.bindings.nvrtc"])
    if answer(programs, "--pipeline-parallel", 2) != expected:
        sys.exit("Two processes give another answer than one.")


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    first, *others = sys.argv[1:]
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as name:
        os.chdir(work := Path(name))
        # The cache goes with the environment, so that each install packs the weights itself.
        os.environ["FIRSTWORD_CACHE_DIR"] = str(work / "venv/cache")
        output_of(["git", "clone", ROOT, "source"])
        commit = output_of(["git", "-C", "source", "rev-parse", "HEAD"]).strip()
        tools = install(others[0], work / "tools", "build")
        output_of([tools / "python", "-m", "build", "--outdir", "dist", "source"])
        [wheel], [sdist] = work.glob("dist/*.whl"), work.glob("dist/*.tar.gz")
        sources = [(python, "wheel", wheel.as_uri()) for python in others]
        sources.append((first, "sdist", sdist.as_uri()))
        sources.append((first, "git", f"git+file://localhost{work}/source@{commit}"))

        print_header("Python", "Source", "Extras", "MB", "Answer")
        expected = None
        for python, kind, url in sources:
            version = output_of([python, "--version"]).split()[1]
            for extras in ("", EXTRAS):
                programs = install(python, work / "venv", f"firstword{extras} @ {url}")
                size_mb = int(output_of(["du", "-sk", programs.parent]).split()[0]) * 1024 / 1e6
                results = try_commands(programs)
                expected = expected or results
                print_row(version, kind, extras or "none", round(size_mb), results[0])
                if results != expected:
                    sys.exit("The answer or the vector differs from that of the first install.")
                if extras:
                    try_extras(programs, results[0])
                elif size_mb >= MAX_BASE_MB:
                    sys.exit(f"The base install must stay under {MAX_BASE_MB} MB.")


if __name__ == "__main__":
    main()
