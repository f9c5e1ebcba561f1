"""A whole model that gives one vector for a text, or one score for a pair of texts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from firstword.checkpoint.matching import Naming
from firstword.checkpoint.pipeline import Dense, Pipeline, TextPooling
from firstword.graph.ops.base import Value
from firstword.graph.ops.control import Pooling
from firstword.graph.ops.rows import Activation, SoftCap
from firstword.graph.tracer import Ops
from firstword.graph.weights import Matrix
from firstword.models.decoder import Decoder
from firstword.models.layers import Chain, Layer, Linear


@dataclass(frozen=True, kw_only=True)
class Encoder:
    embedding: Matrix
    on_embedding: Layer
    blocks: Sequence[Layer]  # each is a Chain whose last part, the MLP, treats every row alone
    final_norm: Layer = Chain()
    pooling: TextPooling = "mean"
    head: Layer = Chain()  # runs on the pooled vector
    max_context: int
    opens_attention: bool = False  # its blocks are a decoder's, but are to look both ways
    token_types: int = 0  # how many it tells apart
    naming: Naming

    @classmethod
    def of_decoder(cls, decoder: Decoder) -> "Encoder":
        """Takes a decoder without its output layer."""
        unused = rf"{decoder.unused_tensors}|lm_head\.weight"
        return cls(
            embedding=decoder.embedding,
            on_embedding=decoder.on_embedding,
            blocks=decoder.blocks,
            final_norm=decoder.final_norm,
            max_context=decoder.max_context,
            naming=Naming(decoder.optional_prefix, unused=unused, rules=decoder.rules),
        )

    @property
    def vocab_size(self) -> int:
        return self.embedding.rows

    def for_vectors(self, pipeline: Pipeline) -> "Encoder":
        head = Chain(*map(_dense_layer, pipeline.dense))
        return replace(self, pooling=pipeline.pooling, head=head)

    def forward(self, ops: Ops) -> Value:
        ops.bidirectional = self.opens_attention
        x = self.on_embedding(ops, ops.embed(self.embedding))
        if self.pooling not in ("cls", "lasttoken"):
            for block in ops.layers(self.blocks):
                x = block(ops, x)
            return self.head(ops, ops.apply(Pooling(self.pooling), self.final_norm(ops, x)))
        # One token stands for the text, so the last MLP runs on that token alone.
        *blocks, last = self.blocks
        assert isinstance(last, Chain)
        for block in ops.layers([*blocks, Chain(*last.layers[:-1])]):
            x = block(ops, x)
        return Chain(last.layers[-1], self.final_norm, self.head)(ops, ops.logit_rows(x))


@dataclass(frozen=True)
class Activate:
    function: str

    def __call__(self, ops: Ops, x: Value) -> Value:
        if self.function == "tanh":
            return ops.apply(SoftCap(1.0), x)
        function: Activation = self.function  # type: ignore[assignment]
        return x if function == "identity" else ops.activate(function, x)


def float_linear(name: str, inputs: int, outputs: int, bias: bool = True) -> Linear:
    """Makes a layer of a head. It runs once for each text, so quantizing it would gain nothing."""
    linear = Linear.named(name, inputs, outputs, bias)
    return replace(linear, weight=replace(linear.weight, keep_floats=True))


def _dense_layer(dense: Dense) -> Layer:
    linear = float_linear(dense.name, dense.inputs, dense.outputs, dense.bias)
    return Chain(linear, Activate(dense.activation))
