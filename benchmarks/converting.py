"""Random checkpoints, put through llama.cpp's own converter."""

import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from firstword.config import EngineOptions, KVMemory
from firstword.insight.quality import compare
from firstword.service.model import open_model
from harness import hub_id, output_of

# For some families transformers swaps in their own tokenizer class, and the converter would then
# no longer recognize SmolLM2's.
_CONVERTER = """
import sys
sys.path.insert(0, sys.argv.pop(1))
import convert_hf_to_gguf, conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "smollm"
convert_hf_to_gguf.main()
"""


def add_padded_tokenizer(folder: Path, vocab_size: int) -> None:
    """SmolLM2's, which the converter knows."""
    saved = json.loads(Path(hf_hub_download(hub_id("135M"), "tokenizer.json")).read_bytes())
    vocab = saved["model"]["vocab"]
    vocab |= {f"filler{index}": index for index in range(len(vocab), vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    config = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def convert(source: Path, folder: Path, path: Path, float_type: str) -> Path:
    recurrent = "qwen3_5" in json.loads((folder / "config.json").read_text())["model_type"]
    flags = ["--outtype", float_type, "--outfile", path, *["--no-mtp"] * recurrent]
    output_of([sys.executable, "-c", _CONVERTER, source, folder, *flags])
    return path


def divergence(gguf: Path, folder: Path, tokens: int, cache: Path) -> float:
    """Mean KL of our logits from the GGUF file, from ours from the safetensors."""
    options = EngineOptions(
        weights="full", kv_memory=KVMemory(1024, True), max_context=1024, cache_dir=cache
    )
    ours, original = (open_model(str(path), options) for path in (gguf, folder))
    window = np.random.default_rng(0).integers(20, 280, tokens).tolist()
    return compare(ours, original, [window]).kl_divergence
