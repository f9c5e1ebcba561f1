"""Checks that every family's tiny checkpoint reads the same after llama.cpp's converter.

python benchmarks/gguf_families.py LLAMA_CPP_SOURCE
"""

import sys
import tempfile
from pathlib import Path

from converting import add_padded_tokenizer, convert, divergence

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.checkpoints import FAMILIES, save_tiny


def check(source: Path, family: str) -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "model")
        if family.startswith("gemma4"):  # its converter wants byte fallback
            save_tiny(family, folder, vocab_size=290, vocab_size_per_layer_input=290)
        else:
            # The converter needs an old key of GPT-2's, and does not record Mistral's window.
            own = {"gpt2": {"n_ctx": 1024}, "mistral": {"sliding_window": None}}.get(family, {})
            add_padded_tokenizer(save_tiny(family, folder, vocab_size=49152, **own), 49152)
        try:
            path = convert(source, folder, Path(name, "model.gguf"), "f32")
        except SystemExit as failure:
            print(f"{family}: not converted: {str(failure).splitlines()[-1]}", flush=True)
            return False
        found = divergence(path, folder, 200, Path(name))
    print(f"{family}: KL {found:.1e}", flush=True)
    return found < 1e-6


if __name__ == "__main__":
    results = [check(Path(sys.argv[1]), family) for family in sys.argv[2:] or FAMILIES]
    sys.exit(not all(results))
