"""Whole models give the CPU's logits, bit for bit."""

import numpy as np
import pytest
from twins import assert_same_floats

from support.checkpoints import FAMILIES, SMOL, format_cases
from support.commands import require
from support.logits import our_logits, random_tokens

pytestmark = pytest.mark.slow


@pytest.fixture
def compare(some_gpu, cache_dir):
    def compare(model, tokens, sizes, **options):
        options |= {"cache_dir": cache_dir, "kv_memory": "512tokens", "threads": 1}
        expected = our_logits(model, tokens, **options)
        assert np.isfinite(expected).all()
        assert_same_floats(our_logits(model, tokens, sizes, device="cuda", **options), expected)

    return compare


@pytest.mark.parametrize(("family", "weights", "kv_cache"), format_cases(FAMILIES))
def test_a_family(compare, tiny_of, family, weights, kv_cache):
    """The prompt is longer than any of the tiny models' windows."""
    compare(tiny_of(family), random_tokens(75), (73, 1, 1), weights=weights, kv_cache=kv_cache)


@pytest.mark.parametrize("weights", ["q8", "q4"])
def test_a_real_model(compare, weights):
    import huggingface_hub

    require(huggingface_hub.try_to_load_from_cache(SMOL, "config.json"), SMOL)
    compare(SMOL, [504, 3575, 282, 4649, 314], (4, 1), weights=weights)
