"""Qwen3-Next: Qwen3.5 with experts, whose DeltaNet projections are fused by key head."""

from dataclasses import replace
from itertools import accumulate, pairwise

from firstword.checkpoint.settings import Settings
from firstword.checkpoint.tensor_rules import SplitRows, halves
from firstword.models import qwen3_5
from firstword.models.decoder import Decoder


def build(config: Settings) -> Decoder:
    decoder = qwen3_5.sparse_decoder(config)
    sharing = config.size("linear_num_value_heads", 32) // config.size("linear_num_key_heads", 16)
    keys = config.size("linear_key_head_dim", 128)
    values = config.size("linear_value_head_dim", 128)
    edges = accumulate([0, keys, keys, sharing * values, sharing * values])
    q, k, v, z = (range(*pair) for pair in pairwise(edges))
    rules = (
        SplitRows("in_proj_qkvz", z.stop, {"in_proj_qkv": [q, k, v], "in_proj_z": [z]}),
        halves("in_proj_ba", max(1, sharing), "in_proj_b", "in_proj_a"),
    )
    return replace(decoder, rules=rules)
