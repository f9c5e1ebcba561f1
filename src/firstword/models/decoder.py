"""A whole model: embeddings, blocks and the output layer."""

from collections.abc import Sequence
from dataclasses import dataclass

from firstword.checkpoint.matching import Naming
from firstword.checkpoint.tensor_rules import Rule
from firstword.graph.ops.base import Value
from firstword.graph.ops.rows import SoftCap
from firstword.graph.tracer import Ops
from firstword.graph.weights import Matrix
from firstword.models.layers import Chain, Layer

# These bound the work of reading a config. What can really run is for the device to say.
MAX_LAYERS = 1024
MAX_HEAD_DIM = 4096


@dataclass(frozen=True, kw_only=True)
class Decoder:
    embedding: Matrix
    on_embedding: Layer = Chain()
    blocks: Sequence[Layer]
    final_norm: Layer
    tied: bool
    soft_cap: float | None = None  # on the logits
    max_context: int
    optional_prefix: str = "model."
    unused_tensors: str = r".*\.rotary_emb\.inv_freq"
    rules: Sequence[Rule] = ()  # they turn stored tensors into those that the layers name

    @property
    def vocab_size(self) -> int:
        return self.embedding.rows

    @property
    def head(self) -> Matrix:
        own = Matrix("lm_head.weight", self.vocab_size, columns=self.embedding.columns)
        return self.embedding if self.tied else own

    @property
    def naming(self) -> Naming:
        aliases = {self.embedding.name: "lm_head.weight"} if self.tied else {}
        return Naming(self.optional_prefix, aliases, self.unused_tensors, self.rules)

    def forward(self, ops: Ops) -> Value:
        x = self.on_embedding(ops, ops.embed(self.embedding))
        for block in ops.layers(self.blocks):
            x = block(ops, x)
        logits = ops.linear(self.final_norm(ops, ops.logit_rows(x)), self.head)
        return ops.apply(SoftCap(self.soft_cap), logits) if self.soft_cap else logits
