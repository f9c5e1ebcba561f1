"""Reads the settings of GGUF files that embed or rerank."""

import logging

from firstword.checkpoint.gguf.settings import Config, GGUFContents, standard
from firstword.checkpoint.pipeline import QWEN3_RERANKER_FRAME, Dense, Pipeline, TextPooling
from firstword.errors import ModelError

log = logging.getLogger("firstword")

_BERTS = ("bert", "modern-bert", "nomic-bert")
_DECODERS_THAT_ENCODE = ("llama", "qwen2", "qwen3")
_POOLINGS: dict[int, TextPooling] = {1: "mean", 2: "cls", 3: "lasttoken"}
_CLS = 2


def bert(file: GGUFContents) -> Config:
    """Reads BERT's settings. The converter makes RoBERTa a BERT, by dropping unused positions."""
    types = file.tensors.get("token_types.weight")
    config = file.renamed(
        num_hidden_layers="block_count",
        max_position_embeddings="context_length",
        hidden_size="embedding_length",
        intermediate_size="feed_forward_length",
        num_attention_heads="attention.head_count",
        layer_norm_eps="attention.layer_norm_epsilon",
        rope_theta="rope.freq_base",
    )
    if types:
        return config | {"type_vocab_size": types.shape[0] if len(types.shape) > 1 else 1}
    return config | {"type_vocab_size": 0}


def bert_or_distilbert(file: GGUFContents) -> Config:
    config = bert(file)
    if config["type_vocab_size"]:
        return config
    sizes = file.renamed(
        dim="embedding_length",
        n_layers="block_count",
        n_heads="attention.head_count",
        hidden_dim="feed_forward_length",
    )
    return config | sizes | {"model_type": "distilbert"}


def modern_bert(file: GGUFContents) -> Config:
    config = bert(file) | file.renamed(
        norm_eps="attention.layer_norm_epsilon",
        local_attention="attention.sliding_window",
        global_attn_every_n_layers="attention.sliding_window_pattern",
        global_rope_theta="rope.freq_base",
        local_rope_theta="rope.freq_base_swa",
        hidden_activation="hidden_activation",
        classifier_activation="classifier.activation",
    )
    # As in llama.cpp, a reranker whose file does not say takes the mean.
    takes_first = file.settings.get("classifier.pooling_type") == _CLS
    return config | {
        "classifier_pooling": "cls" if takes_first else "mean",
        "classifier_bias": "cls.bias" in file.tensors,
        "norm_bias": "output_norm.bias" in file.tensors,
        "attention_bias": bool(file.rows_of("attn_qkv.bias")),
        "mlp_bias": bool(file.rows_of("ffn_up.bias")),
    }


def qwen3(file: GGUFContents) -> Config:
    score = file.tensors.get("cls.output.weight")
    return standard(file) | ({"score_outputs": score.shape[0]} if score else {})


def read_pipeline(file: GGUFContents, architecture: str, name: str) -> Pipeline | None:
    """Says how the model embeds or reranks, or returns None if it only generates text.

    GGUF has no place for prompts. As in llama.cpp's server, vectors are always normalized.
    """
    kind = file.settings.get("pooling_type")
    pooling = _POOLINGS.get(kind) if isinstance(kind, int) else None
    has_head = "cls.output.weight" in file.tensors or "cls.weight" in file.tensors
    if architecture == "qwen3" and has_head:
        return Pipeline(task="rerank", frame=QWEN3_RERANKER_FRAME)
    if architecture in _BERTS and has_head and not pooling:
        if "cls.output.weight" in file.tensors and "cls.weight" in file.tensors:
            return Pipeline(task="rerank")
        if architecture != "modern-bert":  # Its masked-language head is named "cls" too.
            raise ModelError(
                f"{name} lacks a layer of its reranking head, which llama.cpp's converter drops "
                "from BERT models. Its scores would be wrong: use the model's safetensors."
            )
    always_embeds = architecture in (*_BERTS, "gemma-embedding")
    if not always_embeds and not (pooling and architecture in _DECODERS_THAT_ENCODE):
        return None
    if not pooling:
        log.warning("%s does not say how to pool its tokens, so their mean is taken.", name)
    stored = (file.tensors.get(f"dense_{number}.weight") for number in (2, 3))
    dense = tuple(
        Dense(name=each.name.removesuffix(".weight"), inputs=each.shape[-1], outputs=each.shape[0])
        for each in stored
        if each
    )
    if architecture == "gemma-embedding" and not dense:
        log.warning(
            "%s was converted without --sentence-transformers-dense-modules, so its vectors "
            "cannot be mixed with those of the original model.",
            name,
        )
    generates = not always_embeds and "output.weight" in file.tensors and not dense
    return Pipeline(
        task="embed", pooling=pooling or "mean", dense=dense, normalize=True, generates=generates
    )
