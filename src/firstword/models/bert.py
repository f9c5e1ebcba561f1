"""BERT: learned positions and token types, and a LayerNorm after each residual sum.

RoBERTa, XLM-R and CamemBERT leave the first rows of the position table unused. DistilBERT has no
token types, and other names for everything.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from firstword.checkpoint.matching import Naming
from firstword.checkpoint.settings import Settings
from firstword.checkpoint.tensor_rules import Rename
from firstword.graph.caches import KVCache
from firstword.graph.ops.rows import EmbedIndex
from firstword.graph.weights import Matrix
from firstword.models.encoder import Activate, Encoder, float_linear
from firstword.models.layers import (
    MLP,
    AddEmbedding,
    Attention,
    Chain,
    Layer,
    LayerNorm,
    Linear,
    Residual,
)
from firstword.models.parts import Parts

_RULES = (
    Rename(r"^(bert|roberta|mpnet|distilbert|nomic_bert)\.", ""),
    Rename(r"\.gamma$", ".weight"),
    Rename(r"\.beta$", ".bias"),
)
# These are buffers, and the heads of other tasks.
_UNUSED = r"embeddings\.\w+_ids|(pooler|cls|lm_head|(pre_)?classifier|qa_outputs|vocab_\w+)\..*"
_DISTILBERT_NAMES = {
    r"^transformer\.": "encoder.",
    r"\.q_lin\.": ".self.query.",
    r"\.k_lin\.": ".self.key.",
    r"\.v_lin\.": ".self.value.",
    r"\.out_lin\.": ".output.dense.",
    r"\.sa_layer_norm\.": ".attention.output.LayerNorm.",
    r"\.ffn\.lin1\.": ".intermediate.dense.",
    r"\.ffn\.lin2\.": ".output.dense.",
    r"\.output_layer_norm\.": ".output.LayerNorm.",
    r"^pre_classifier\.": "pooler.dense.",
}


class EncoderParts(Parts):
    """Makes layers under the config keys and tensor names that BERT gave to its relatives."""

    def __init__(self, config: Settings) -> None:
        super().__init__(config.with_defaults(hidden_act="gelu", max_position_embeddings=512))
        self.epsilon = config.number("layer_norm_eps", 1e-12)
        self.inner = config.size("intermediate_size")
        self.token_types = config.count("type_vocab_size", 2)
        if (kind := config.get("position_embedding_type", "absolute")) != "absolute":
            config.refuse(f"position_embedding_type {kind!r:.40} is not supported.")
        if config.flag("is_decoder", False):
            config.refuse("is_decoder is not supported.")

    def layer_norm(self, name: str) -> LayerNorm:
        return LayerNorm(name, self.width, self.epsilon)

    def table(self, name: str, rows: int, index: EmbedIndex, first_row: int = 0) -> AddEmbedding:
        whole = Matrix(f"embeddings.{name}.weight", rows, columns=self.width, keep_floats=True)
        return AddEmbedding(whole.part(range(first_row, rows)), index)

    def both_ways(
        self, layer: int, qkv: Sequence[Linear], out: Linear, window: int = 0
    ) -> Attention:
        if self.heads * self.head_dim != self.width:
            self.config.refuse("hidden_size must be num_attention_heads times the head size.")
        cache = KVCache(layer, self.heads, self.head_dim, window=window, bidirectional=True)
        query, key, value = qkv
        return Attention(query, key, value, out, cache, scale=1 / math.sqrt(self.head_dim))

    def post_norm_block(self, attention: Layer, mlp: Layer, norms: Sequence[str]) -> Chain:
        first, second = map(self.layer_norm, norms)
        return Chain(Chain(Residual(attention), first), Chain(Residual(mlp), second))

    def bert_attention(self, layer: int) -> Attention:
        name, width = f"encoder.layer.{layer}.attention", self.width
        *qkv, out = (
            Linear.named(f"{name}.{part}", width, width, bias=True)
            for part in ("self.query", "self.key", "self.value", "output.dense")
        )
        return self.both_ways(layer, qkv, out)

    def bert_block(self, layer: int, attention: Layer) -> Chain:
        name = f"encoder.layer.{layer}"
        up = Linear.named(f"{name}.intermediate.dense", self.width, self.inner, bias=True)
        down = Linear.named(f"{name}.output.dense", self.inner, self.width, bias=True)
        norms = f"{name}.attention.output.LayerNorm", f"{name}.output.LayerNorm"
        return self.post_norm_block(attention, MLP(up, down, self.activation), norms)

    def encoder(
        self, blocks: Sequence[Layer], *, first_position: int | None, head: Sequence[str]
    ) -> Encoder:
        """Puts embeddings and a reranking head around the blocks.

        `first_position` is the first used row of the position table, or None if there is no table.
        `head` names the hidden layer and the output layer that a reranker of this family has.
        """
        types = positions = None
        if self.token_types:
            types = self.table("token_type_embeddings", self.token_types, "token_type")
        if first_position is not None:
            if first_position >= self.context:
                self.config.refuse("max_position_embeddings leaves no room for a text.")
            positions = self.table("position_embeddings", self.context, "position", first_position)
        vocab_size = self.config.size("vocab_size")
        return Encoder(
            embedding=Matrix("embeddings.word_embeddings.weight", vocab_size, columns=self.width),
            on_embedding=Chain(types, positions, self.layer_norm("embeddings.LayerNorm")),
            blocks=blocks,
            pooling="cls",
            head=Chain(
                float_linear(head[0], self.width, self.width),
                Activate("relu" if self.config.get("model_type") == "distilbert" else "tanh"),
                float_linear(head[1], self.width, 1),
            ),
            max_context=self.context - (first_position or 0),
            token_types=self.token_types,
            naming=Naming(unused=_UNUSED, rules=_RULES),
        )


BERT_HEAD = "pooler.dense", "classifier"
ROBERTA_HEAD = "classifier.dense", "classifier.out_proj"


def with_renamed(encoder: Encoder, names: dict[str, str]) -> Encoder:
    """Adds rules that replace patterns in a checkpoint's names by what the layers call them."""
    rules = (*encoder.naming.rules, *(Rename(*pair) for pair in names.items()))
    return replace(encoder, naming=replace(encoder.naming, rules=rules))


def build(config: Settings, first_position: int = 0, head: Sequence[str] = BERT_HEAD) -> Encoder:
    parts = EncoderParts(config)
    blocks = [parts.bert_block(layer, parts.bert_attention(layer)) for layer in parts.layers]
    return parts.encoder(blocks, first_position=first_position, head=head)


def build_roberta(config: Settings) -> Encoder:
    return build(config, config.count("pad_token_id", 1) + 1, ROBERTA_HEAD)


def build_distilbert(config: Settings) -> Encoder:
    config = config.with_values(
        hidden_size=config.size("dim", 768),
        num_hidden_layers=config.size("n_layers", 6),
        num_attention_heads=config.size("n_heads", 12),
        intermediate_size=config.size("hidden_dim", 3072),
        hidden_act=config.get("activation", "gelu"),
        type_vocab_size=0,
    )
    return with_renamed(build(config), _DISTILBERT_NAMES)
