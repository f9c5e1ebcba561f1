"""Whole programs on the native runner, against NumPy. They need no checkpoint and no PyTorch."""

import numpy as np
import pytest

from firstword.models import build_model
from firstword.models.settings import Settings
from firstword.ops.compression import compressed
from firstword.ops.interface import Matrix
from firstword.ops.isa import runnable_isas
from firstword.ops.packed import Weights
from firstword.ops.pages import allocate
from firstword.ops.program import Program
from firstword.ops.tracer import Value, host_call, trace
from firstword.step import Pools
from firstword.worker.worker import ReferenceBackend
from support.checkpoints import FAMILIES, VOCAB
from support.logits import assert_same_bits, mean_kl, random_tokens, run_chunks
from support.programs import pack


@pytest.mark.parametrize("family", ["gpt2", "gemma4_text experts", "qwen3_5_moe_text"])
@pytest.mark.parametrize(("layout", "kv_format"), [("f32", "f16"), ("q8", "q8")])
def test_a_program_equals_numpy_and_a_paused_one_equals_it(isa, family, layout, kv_format):
    config = FAMILIES[family] | {"model_type": family.split()[0], "vocab_size": VOCAB}
    forward = compressed(build_model(Settings(config, family)).forward, kv_format, {})
    traced, weights, rng = trace(forward), Weights(), np.random.default_rng(0)
    for weight in traced.weights:
        values = rng.normal(0, 0.1, (weight.rows, *weight.stored_shape[1:])).astype(np.float32)
        if isinstance(weight, Matrix):
            weights.matrices[weight] = pack(isa, values, "f32" if weight.keep_floats else layout)
        else:
            weights.vectors[weight] = -np.exp(values) if "A_log" in weight.name else 1 + values
    windows = any(cache.window for cache in traced.caches)
    pools = Pools(20, 45, 20) if windows else Pools(20, slots=1)
    calls, tokens = trace(forward, weights.is_quantized).calls, random_tokens(300)

    def run_on(kernels):
        memory = allocate(traced.caches, traced.recurrences, pools)
        program = Program(calls, weights, memory, kernels, 3)
        return program, run_chunks(program, tokens, (256, 1, 5))

    program, logits = run_on(isa)
    if layout == "f32":
        assert mean_kl(run_chunks(ReferenceBackend(forward, weights), tokens), logits) < 1e-4
    else:  # NumPy does not round activations, and would choose other experts
        assert_same_bits(logits, run_on(runnable_isas()["scalar"])[1])

    seen, paused = [], []
    for call in calls[:-1]:
        paused.append(call)
        if call.name in ("add", "select"):
            out = Value(0, call.output.in_head)
            paused.append(host_call("", (call.output,), out, lambda x, _: seen.append(len(x[0]))))
    assert_same_bits(run_chunks(program.with_calls([*paused, calls[-1]]), tokens), logits)
    assert set(seen) == {256, 48, 16, 44}  # the steps' rows, and their slices of logits
