"""Real models, and tiny random ones saved by transformers."""

import json
import shutil

import tokenizers
from tokenizers import decoders, pre_tokenizers, processors

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
VOCAB = 301
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

# No size is a multiple of a vector, a group or a panel.
FAMILIES = {
    "llama": {
        "hidden_size": 78,
        "intermediate_size": 150,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 20,
        "max_position_embeddings": 1024,
    },
    "gpt2": {"n_embd": 78, "n_head": 3, "n_layer": 2, "n_positions": 1024},
}


def tiny_tokenizer():
    """As SentencePiece: it adds BOS, marks a text's start with a space and falls back to bytes."""
    pieces = ["<unk>", "<s>", "</s>", "<|turn|>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abcdefghijklmnopqrstuvwxyz", "▁t", "he", "▁the"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:4])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer


def save_tiny(family, folder, dtype="float32", shard_size="1GB", **overrides):
    """Weights are large, so that attention is sharp and a wrong position or scale shows."""
    import torch
    import transformers

    settings = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **settings | FAMILIES[family] | overrides)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_gain = weight.ndim == 1 and name.endswith("weight")
            weight.normal_(1.0 if is_gain else 0.0, 0.17)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    tiny_tokenizer().save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def copy_of(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


def edit_json(path, drop=(), **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in drop}))
