"""Encoders give the CPU's vectors and scores, bit for bit."""

import pytest
from devices import test_encoder_kernels as shared
from twins import assert_same_floats

from support.encoders import MINI, TEXTS, our_scores, our_vectors, save_reranker

pytestmark = pytest.mark.slow

test_attention_in_both_directions = shared.test_attention_in_both_directions
test_pooling_and_token_types = shared.test_pooling_and_token_types


@pytest.fixture
def on_both(some_gpu, cache_dir):
    def on_both(compute, *arguments, **options):
        options |= {"cache_dir": cache_dir, "threads": 1}
        expected = compute(*arguments, **options)
        assert_same_floats(compute(*arguments, device="cuda", **options), expected)

    return on_both


@pytest.mark.parametrize(("family", "weights"), [("mpnet", "full"), ("gemma3_text", "q8")])
def test_a_family(on_both, embedder_of, family, weights):
    """The longest text has two spans."""
    on_both(our_vectors, embedder_of(family), TEXTS, weights=weights)


def test_a_reranker(on_both, tmp_path):
    on_both(our_scores, save_reranker("bert", tmp_path), "the text", TEXTS[:3], weights="q8")


def test_a_real_model(on_both):
    on_both(our_vectors, MINI, ["Hello", ""], weights="q8")
