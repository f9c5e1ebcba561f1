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
from firstword.step import IMAGE_MARKS, IMAGE_VECTORS

# These bound the work of reading a config. What can really run is for the device to say.
MAX_LAYERS = 1024
MAX_HEAD_DIM = 4096
HEAD_NAME = "lm_head.weight"


@dataclass(frozen=True, kw_only=True)
class Decoder:
    embedding: Matrix
    on_embedding: Layer = Chain()
    blocks: Sequence[Layer]
    final_norm: Layer
    tied: bool
    soft_cap: float | None = None  # bounds the logits
    max_context: int
    # An image's row brings so many vectors. The first takes the place of its embedding, and the
    # others are added to the outputs of the first blocks.
    image_vectors: int = 0
    optional_prefix: str = "model."
    unused_tensors: str = r".*\.rotary_emb\.inv_freq"
    rules: Sequence[Rule] = ()  # they turn stored tensors into those that the layers name

    @property
    def vocab_size(self) -> int:
        return self.embedding.rows

    @property
    def head(self) -> Matrix:
        own = Matrix(HEAD_NAME, self.vocab_size, columns=self.embedding.columns)
        return self.embedding if self.tied else own

    @property
    def naming(self) -> Naming:
        aliases = {self.embedding.name: HEAD_NAME} if self.tied else {}
        return Naming(self.optional_prefix, aliases, self.unused_tensors, self.rules)

    def forward(self, ops: Ops) -> Value:
        x = self.on_embedding(ops, ops.embed(self.embedding))
        if self.image_vectors:
            marks, image = ops.given(IMAGE_MARKS, 1), self._image_vector(ops, 0)
            # An image's row has the mark -1, which cancels its embedding. A text's row has the
            # mark 0 and a vector of zeros. So both sums are exact.
            x = ops.add(ops.add(x, ops.multiply(marks, x)), image)
        for number, block in enumerate(ops.layers(self.blocks), 1):
            x = block(ops, x)
            if number < self.image_vectors:
                x = ops.add(x, self._image_vector(ops, number))
        logits = ops.linear(self.final_norm(ops, ops.logit_rows(x)), self.head)
        return ops.apply(SoftCap(self.soft_cap), logits) if self.soft_cap else logits

    def _image_vector(self, ops: Ops, index: int) -> Value:
        width = self.embedding.columns
        vectors = ops.given(IMAGE_VECTORS, self.image_vectors * width)
        return ops.columns(vectors, index * width, width, vectors.width)
