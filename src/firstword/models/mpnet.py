"""MPNet: RoBERTa without token types, whose attention adds a learned bias for each distance."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from firstword.checkpoint.settings import Settings
from firstword.checkpoint.tensors import StoredTensor
from firstword.graph.weights import Filter
from firstword.models.bert import ROBERTA_HEAD, EncoderParts, with_renamed
from firstword.models.encoder import Encoder

_BIASES = "encoder.relative_attention_bias.weight"
_FIRST_POSITION = 2
_MOST_POSITIONS = 1 << 15
_BUCKETS_EACH_WAY, _EXACT_BUCKETS = 16, 8
_NAMES = {
    r"\.attn\.q\.": ".self.query.",
    r"\.attn\.k\.": ".self.key.",
    r"\.attn\.v\.": ".self.value.",
    r"\.attn\.o\.": ".output.dense.",
    r"\.attention\.LayerNorm\.": ".attention.output.LayerNorm.",
}


def _bucket(offset: int) -> int:
    """Short distances have a bucket each. From there on, two buckets cover each doubling."""
    distance = abs(offset)
    bucket = distance
    if distance >= _EXACT_BUCKETS:
        half_doublings = (distance**2 // _EXACT_BUCKETS**2).bit_length() - 1
        bucket = min(_EXACT_BUCKETS + half_doublings, _BUCKETS_EACH_WAY - 1)
    return bucket + _BUCKETS_EACH_WAY if offset > 0 else bucket


@dataclass(frozen=True)
class _SpreadBuckets:
    """Turns the table of [bucket, head] into one of [head, offset from the query to the key]."""

    reach: int

    def __call__(self, name: str, tensor: StoredTensor) -> Mapping[str, StoredTensor]:
        if name != _BIASES:
            return {name: tensor}
        buckets = [_bucket(offset) for offset in range(-self.reach, self.reach + 1)]
        return {name: tensor.rows_at(buckets).transposed()}


def build(config: Settings) -> Encoder:
    config.size("max_position_embeddings", 512, most=_MOST_POSITIONS)
    parts = EncoderParts(config.with_values(type_vocab_size=0))
    reach = parts.context - 1
    biases = Filter(_BIASES, parts.heads, taps=2 * reach + 1)
    blocks = [
        parts.bert_block(layer, replace(parts.bert_attention(layer), distance_biases=biases))
        for layer in parts.layers
    ]
    encoder = parts.encoder(blocks, first_position=_FIRST_POSITION, head=ROBERTA_HEAD)
    naming = replace(encoder.naming, rules=(*encoder.naming.rules, _SpreadBuckets(reach)))
    return with_renamed(replace(encoder, naming=naming), _NAMES)
