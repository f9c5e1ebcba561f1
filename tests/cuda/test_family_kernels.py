"""The CPU's tests of the kernels that only some families use. Here they run on both devices."""

import pytest
from devices import test_family_kernels as shared

pytestmark = pytest.mark.slow

test_placing_columns = shared.test_placing_columns
test_clamped_gate_and_gain = shared.test_the_clamped_gate_and_the_gain_by_position
test_routing_by_sigmoids = shared.test_routing_by_sigmoids
test_one_nan_among_the = shared.test_one_nan_among_the_sigmoids_spoils_only_its_token
test_biased_experts_and_products_by_head = shared.test_biased_experts_and_products_by_head
test_sinks_and_capped_scores = shared.test_sinks_and_capped_scores
test_latent_attention = shared.test_latent_attention
test_convolution = shared.test_convolution
test_selective_scan = shared.test_selective_scan
