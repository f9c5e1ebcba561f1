"""Real models after llama.cpp's converter: their tokens, their logits, and the Granites' speed.

The first run makes the files, for which LLAMA_CPP_SOURCE must name llama.cpp's source folder.
"""

import inspect
import os
import sys
import tempfile
import textwrap
from pathlib import Path

from huggingface_hub import hf_hub_download, model_info

from firstword.config import EngineOptions, KVMemory
from firstword.insight.quality import compare
from firstword.service.model import open_model
from harness import Setting, output_of, print_header, print_row, read_arguments
from speed import DECODE, PREFILL, Row, measure_all

MODELS = {  # each with the type that it is quantized to
    "ibm-granite/granite-4.0-350m": "Q4_K_M",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "Q4_K_M",
    "HuggingFaceTB/SmolLM3-3B": "Q8_0",
}
TARGETS = {PREFILL: 1.5, DECODE: 1.3}
TEXT = inspect.getsource(textwrap) + "Größe, naïve, 東京, 12345.678 🙂"
_NEEDED = "config.json", "model", "tokenizer", "chat_template", "special_tokens_map"


def make(setting: Setting, repo: str) -> None:
    name, kind = Path(repo).name, MODELS[repo]
    names = (file.rfilename for file in model_info(repo).siblings)
    wanted = [x for x in names if x.startswith(_NEEDED) and not x.endswith(".sig")]
    [folder] = {Path(hf_hub_download(repo, x)).parent for x in wanted}
    converter = Path(os.environ["LLAMA_CPP_SOURCE"], "convert_hf_to_gguf.py")
    full = setting.gguf(name, "bf16")
    output_of([sys.executable, converter, folder, "--outtype", "bf16", "--outfile", full])
    output_of([setting.llama_cpp / "llama-quantize", full, setting.gguf(name, kind), kind])


def check(setting: Setting, repo: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        pool = KVMemory(512, in_tokens=True)
        options = EngineOptions(weights="full", kv_memory=pool, cache_dir=Path(cache))
        original, cells = open_model(repo, options), []
        tokens = original.prompts.tokenizer.encode(TEXT)
        for kind in ("bf16", MODELS[repo]):
            converted = open_model(setting.gguf(Path(repo).name, kind), options)
            is_same = converted.prompts.tokenizer.encode(TEXT) == tokens
            cells.append(f"{compare(converted, original, [tokens[:256]]).kl_divergence:.1e}")
            del converted
    print_row(repo, f"{len(tokens):,} {'equal' if is_same else 'DIFFER'}", *cells, MODELS[repo])


def main() -> None:
    setting = read_arguments(__doc__)
    for repo, kind in MODELS.items():
        if not Path(setting.gguf(Path(repo).name, kind)).exists():
            make(setting, repo)
    print_header("GGUF against safetensors", "Token ids", "KL of bf16", "KL, quantized", "To")
    for repo in (repo for repo in MODELS if setting.wants(f"{repo} KL")):
        check(setting, repo)
    names = [Path(repo).name for repo in MODELS if "granite" in repo]
    measure_all(setting, [Row(name, "Q4_K_M", *each) for name in names for each in TARGETS.items()])


if __name__ == "__main__":
    main()
