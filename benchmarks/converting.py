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
# no longer recognize SmolLM2's. Other families' converters insist on tokenizers of their own.
_CONVERTER = """
import sys
sys.path.insert(0, sys.argv.pop(1))
import convert_hf_to_gguf, conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "smollm"
prepare = conversion.base.TextModel.prepare_metadata
def with_plain_tokenizer(model, vocab_only):
    if "Gemma4" not in type(model).__name__:
        model.set_vocab = model._set_vocab_gpt2
    prepare(model, vocab_only)
conversion.base.TextModel.prepare_metadata = with_plain_tokenizer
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


def convert(source: Path, folder: Path, path: Path, float_type: str, *more: str) -> Path:
    family = json.loads((folder / "config.json").read_text())["model_type"]
    lacks_mtp = family.startswith(("qwen3_5", "qwen3_next", "glm4_moe")) and "--mmproj" not in more
    flags = ["--outtype", float_type, "--outfile", path, *["--no-mtp"] * lacks_mtp, *more]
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
