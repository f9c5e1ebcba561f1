"""Embedding models and rerankers after llama.cpp's converter, against their safetensors.

Give llama.cpp's source folder. Real models are used where they are small, and random ones with a
real tokenizer elsewhere.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download, list_repo_files
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from converting import add_padded_tokenizer, convert
from firstword import LLM
from harness import output_of, print_header, print_row

MINI, XLM_R = "sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/xlm-roberta-base"
MODERN = "ibm-granite/granite-embedding-small-english-r2"
TEXTS = ["The quick brown fox.", " Größe, naïve CAFÉ \n ﬁne ", "東京は首都 🙂", "On and on. " * 50]
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "initializer_range": 0.15}
_DECODER = {"vocab_size": 49152, "num_key_value_heads": 1, "head_dim": 32}
_NOMIC = {  # the converter wants the keys of Nomic's own code
    **{"n_embd": 64, "n_inner": 128, "n_positions": 8192, "activation_function": "swiglu"},
    **{"rotary_emb_fraction": 1.0, "rotary_emb_base": 1000, "rotary_emb_scale_base": None},
    **dict.fromkeys(["causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"], False),
    "rotary_emb_interleaved": False,
}
_ONE_LABEL = {"id2label": {0: "LABEL_0"}}
# Each has its family, its class, the model whose tokenizer it takes, and its settings.
RANDOM = {
    "Nomic BERT": ("nomic_bert", "AutoModel", MINI, {"vocab_size": 30522, **_NOMIC}),
    "DistilBERT": ("distilbert", "AutoModel", MINI, {"hidden_dim": 128}),
    "RoBERTa reranker": (
        *("roberta", "AutoModelForSequenceClassification", "FacebookAI/roberta-base"),
        {"type_vocab_size": 1, **_ONE_LABEL},
    ),
    "XLM-R reranker": (
        *("xlm-roberta", "AutoModelForSequenceClassification", XLM_R),
        {"type_vocab_size": 1, "vocab_size": 250002, **_ONE_LABEL},
    ),
    "ModernBERT reranker": (
        *("modernbert", "AutoModelForSequenceClassification", MODERN),
        {"local_attention": 32, **_ONE_LABEL},
    ),
    "Qwen3-Embedding": ("qwen3", "AutoModel", None, _DECODER),
    "Qwen3-Reranker": ("qwen3", "AutoModelForCausalLM", None, _DECODER),
    "EmbeddingGemma": (
        *("gemma3_text", "AutoModel", None),
        _DECODER | {"use_bidirectional_attention": True, "query_pre_attn_scalar": 32},
    ),
}


def download(repo: str, with_weights: bool = True) -> list[Path]:
    endings = (".json", ".txt", ".model", *["model.safetensors"] * with_weights)
    names = (x for x in list_repo_files(repo) if x.endswith(endings) and "onnx" not in x)
    return [Path(hf_hub_download(repo, name)) for name in names if "openvino" not in name]


def save_random(name: str, folder: Path) -> Path:
    family, kind, tokenizer, settings = RANDOM[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES | settings)
    getattr(transformers, kind).from_config(config).save_pretrained(folder)
    if tokenizer:
        for path in download(tokenizer, with_weights=False):
            if path.name.startswith(("tokenizer", "sentencepiece", "special")):
                shutil.copy(path, folder)
    else:
        add_padded_tokenizer(folder, config.vocab_size)
    if name == "EmbeddingGemma":
        saved = json.loads((folder / "config.json").read_text()) | {"sliding_window": 64}
        (folder / "config.json").write_text(json.dumps(saved))
    if kind == "AutoModel":
        pooling = modules.Pooling(64, "lasttoken" if family == "qwen3" else "mean")
        sizes = ((64, 96), (96, 64)) if name == "EmbeddingGemma" else ()
        dense = [modules.Dense(*each, bias=False, activation_function=None) for each in sizes]
        pipeline = [modules.Transformer(str(folder)), pooling, *dense]
        SentenceTransformer(modules=pipeline).save(str(folder / "saved"), create_model_card=False)
        for path in (folder / "saved").glob("[0-9]_*"):
            path.rename(folder / path.name)
        (folder / "saved/modules.json").rename(folder / "modules.json")
    return folder


def results(model: Path, is_reranker: bool, cache: Path) -> np.ndarray:
    with LLM(model, weights="full", cache_dir=cache, max_context=500) as llm:
        if is_reranker:
            ranked = sorted(llm.rerank("A fox?", TEXTS), key=lambda result: result.index)
            return np.array([result.score for result in ranked])
        vectors = llm.embed(TEXTS)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    source, only = Path(sys.argv[1]), "".join(sys.argv[2:])
    print_header("GGUF against safetensors", "Largest difference", "Target")
    for name in (name for name in (MINI, MODERN, *RANDOM) if only in name):
        with tempfile.TemporaryDirectory() as temporary:
            work, path = Path(temporary), Path(temporary, "model.gguf")
            if name in RANDOM:
                folder = save_random(name, work / name)
            else:
                folder = next(x for x in download(name) if x.name == "model.safetensors").parent
            if name in RANDOM and not RANDOM[name][2]:
                convert(source, folder, path, "f32", "--sentence-transformers-dense-modules")
            else:
                converter = source / "convert_hf_to_gguf.py"
                output_of(
                    [sys.executable, converter, folder, "--outtype", "f32", "--outfile", path]
                )
            ours, original = (results(x, "eranker" in name, work) for x in (path, folder))
        print_row(name, f"{np.abs(ours - original).max():.1e}", "1e-4")


if __name__ == "__main__":
    main()
