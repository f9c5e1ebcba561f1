"""The ranks' shares of a graph together give logits bit-identical to those of the whole graph."""

from functools import partial

import numpy as np
import pytest

from firstword.devices.cpu.isa import choose_isa
from firstword.graph.rewrites.kv_compression import with_kv_format
from support.checkpoints import FAMILIES
from support.logits import assert_same_bits, random_tokens
from support.programs import cpu, family_graph, random_weights, sized_groups
from support.ranks import logits_of, logits_on_ranks

# The first chunk is longer than a slice of the head and than most windows.
CHUNKS = [random_tokens(count, seed=count) for count in (60, 1, 19)]
# Only the first layers of Gemma 4 can be cut off, and only if later ones hold the shared KV.
DEEPER = {
    "gemma4_text": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
    }
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("tensor", "stages", "layout", "kv_format"),
    [(2, 1, "f32", "f16"), (1, 2, "f32", "f16"), (3, 2, "q8", "q8/turbo4")],
)
def test_shares_equal_the_whole(family, tensor, stages, layout, kv_format):
    device = partial(cpu, choose_isa(), threads=1)
    graph = with_kv_format(family_graph(family, **DEEPER.get(family, {})), kv_format, {})
    weights = random_weights(choose_isa(), graph, layout)
    whole = logits_of(device().compile(graph, weights, sized_groups(graph)), CHUNKS)
    assert np.isfinite(whole).all()
    for logits in logits_on_ranks(device, graph, weights, CHUNKS, tensor=tensor, stages=stages):
        assert_same_bits(logits, whole)
