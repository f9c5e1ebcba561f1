"""Checks that every family's tiny checkpoint reads the same after llama.cpp's converter.

python benchmarks/gguf_families.py LLAMA_CPP_SOURCE [--fuse-qkv] [FAMILY ...]
"""

import sys
import tempfile
from pathlib import Path

from converting import add_padded_tokenizer, convert, divergence

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.checkpoints import FAMILIES, RELATIVES, respell_as_published, save_tiny


def check(source: Path, family: str, flags: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "model")
        if family.startswith("gemma4"):  # its converter wants byte fallback
            save_tiny(family, folder, vocab_size=290, vocab_size_per_layer_input=290)
        else:
            # The converter needs an old key of GPT-2's, and does not record Mistral's window.
            own = {"gpt2": {"n_ctx": 1024}, "mistral": {"sliding_window": None}}.get(family, {})
            add_padded_tokenizer(save_tiny(family, folder, vocab_size=49152, **own), 49152)
            if family in RELATIVES or family == "granitemoehybrid":
                respell_as_published(folder)
        try:
            path = convert(source, folder, Path(name, "model.gguf"), "f32", *flags)
        except SystemExit as failure:
            print(f"{family}: not converted: {str(failure).splitlines()[-1]}", flush=True)
            return False
        found = divergence(path, folder, 200, Path(name))
    print(f"{family}: KL {found:.1e}", flush=True)
    return found < 1e-6


if __name__ == "__main__":
    flags = [word for word in sys.argv[2:] if word.startswith("--")]
    families = [word for word in sys.argv[2:] if word not in flags] or FAMILIES
    results = [check(Path(sys.argv[1]), family, flags) for family in families]
    sys.exit(not all(results))
