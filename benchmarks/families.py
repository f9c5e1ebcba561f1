"""Other families beside llama.cpp, on random weights of their real shapes.

The first run makes the files, for which LLAMA_CPP_SOURCE must name llama.cpp's source folder.
"""

import os
import tempfile
from pathlib import Path

import torch
import transformers

from converting import add_padded_tokenizer, convert, divergence
from harness import Setting, output_of, print_header, print_row, read_arguments
from speed import DECODE, PREFILL, Row, measure_all

_KEYS = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"
_KEYS += "num_attention_heads", "num_key_value_heads", "head_dim"
SHAPES = {
    "Qwen3-0.6B": ("qwen3", (151936, 1024, 3072, 28, 16, 8, 128), {}),
    "Gemma-3-1B": ("gemma3_text", (262144, 1152, 6912, 26, 4, 1, 256), {"sliding_window": 512}),
    "Qwen3.5-0.8B": (
        "qwen3_5_text",
        (248320, 1024, 3584, 24, 8, 2, 256),
        {"linear_num_value_heads": 16},
    ),
    # No published model is this small: 1.4B parameters, of which a token reads 0.4B.
    "Qwen3-MoE-1.4B": (
        "qwen3_moe",
        (151936, 1024, 3072, 12, 16, 4, 128),
        {
            "num_experts": 64,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 512,
            "norm_topk_prob": True,
        },
    ),
    "LFM2-1.2B": (
        "lfm2",
        (65536, 2048, 12288, 16, 32, 8, 64),
        {"full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    ),
    # It has a sixth of gpt-oss-20b's layers, and a quarter of its vocabulary.
    "gpt-oss-4-layers": (
        "gpt_oss",
        (49152, 2880, 2880, 4, 64, 8, 64),
        {"num_local_experts": 32, "tie_word_embeddings": False},
    ),
}
# No GGUF file is made of this one. Only its vocabulary is smaller than the real model's.
GEMMA_4_E2B = (
    "gemma4_text",
    (49152, 1536, 6144, 35, 8, 1, 256),
    {
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": 49152,
    },
)
# Each shape's type, with the targets for prefill and decode.
RACES = dict.fromkeys(SHAPES, ("Q4_0", 1.2, 1.2))
RACES |= {"LFM2-1.2B": ("Q4_K_M", 1.5, 1.3), "gpt-oss-4-layers": ("MXFP4_MOE", 1.5, 1.3)}


def save_random(name: str, folder: Path) -> None:
    family, sizes, more = (SHAPES | {"Gemma-4-E2B": GEMMA_4_E2B})[name]
    settings = dict(zip(_KEYS, sizes, strict=True), tie_word_embeddings=True) | more
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.ndim == 1):
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    add_padded_tokenizer(folder, config.vocab_size)


def make(setting: Setting, name: str) -> None:
    folder, full = setting.ggufs / name, Path(setting.gguf(name, "bf16"))
    save_random(name, folder)
    convert(Path(os.environ["LLAMA_CPP_SOURCE"]), folder, full, "bf16")
    kind = RACES[name][0]
    output_of([setting.llama_cpp / "llama-quantize", full, setting.gguf(name, kind), kind])


def main() -> None:
    setting = read_arguments(__doc__)
    rows = [
        Row(name, kind, work, target)
        for name, (kind, *targets) in RACES.items()
        for work, target in zip((PREFILL, DECODE), targets, strict=True)
    ]
    rows = [row for row in rows if setting.wants(row.name)]
    checked = [name for name in SHAPES if setting.wants(f"{name} KL")]
    for name in {*checked, *(row.size for row in rows)}:
        if not Path(setting.gguf(name, RACES[name][0])).exists():
            make(setting, name)
    print_header("bf16 GGUF against safetensors", "KL", "Target")
    for name in checked:
        with tempfile.TemporaryDirectory() as cache:
            files = Path(setting.gguf(name, "bf16")), setting.ggufs / name
            print_row(name, f"{divergence(*files, 600, Path(cache)):.1e}", "1e-4")
    measure_all(setting, rows)


if __name__ == "__main__":
    main()
