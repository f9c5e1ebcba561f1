"""Whole models give the CPU's logits, bit for bit."""

import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache
from twins import assert_same_floats

from support.checkpoints import FAMILIES, SMOL, format_cases, save_tiny
from support.commands import require
from support.gguf_files import convert, random_matrices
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


def test_experts_in_mxfp4(compare, tmp_path):
    """Rows end within a bundle, as gpt-oss's do."""
    sizes = {"hidden_size": 192, "intermediate_size": 320, "num_attention_heads": 2, "head_dim": 32}
    folder = save_tiny("mixtral", tmp_path, num_hidden_layers=1, num_key_value_heads=2, **sizes)
    path = convert(folder, tmp_path / "model.gguf", random_matrices(["mxfp4"]))
    compare(path, random_tokens(12), (11, 1))


@pytest.mark.parametrize("weights", ["q8", "q4"])
def test_a_real_model(compare, weights):
    require(try_to_load_from_cache(SMOL, "config.json"), SMOL)
    compare(SMOL, [504, 3575, 282, 4649, 314], (4, 1), weights=weights)
