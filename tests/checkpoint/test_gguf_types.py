"""GGUF's types at their edges: damaged blocks, factors in other tensors, and changed logits."""

import json
from dataclasses import replace
from unittest import mock

import gguf
import numpy as np
import pytest

from firstword import LLM, FirstwordError, ModelError, SamplingParams
from firstword.batch.requests import RowReader
from firstword.batch.runner import BatchRun
from firstword.checkpoint.gguf.blocks import KEPT
from firstword.config import EngineOptions
from firstword.insight.shapes import read_shape
from support.checkpoints import save_tiny
from support.gguf_files import Type, convert, random_blocks, random_matrices
from support.logits import assert_same_bits, mean_kl, our_logits, random_tokens
from support.programs import pack_blocks

pytestmark = pytest.mark.slow

TOKENS = random_tokens(30)


@pytest.mark.parametrize("kind", ["q5_k", "q2_k", "iq4_xs", "mxfp4", "iq1_m", "iq2_s", "tq2_0"])
def test_blocks_of_zeros_are_exact_and_those_of_nan_are_reported(kind):
    zeros = np.zeros_like(random_blocks(kind, 3, 256))
    assert not pack_blocks(kind, zeros, 256).to_floats().any()
    assert pack_blocks(kind, ~zeros, 256) is None


def test_mxfp4_keeps_its_size_at_the_width_of_gpt_oss():
    blocks = random_blocks("mxfp4", 32, 2880)
    matrix = pack_blocks("mxfp4", blocks, 2880)
    np.testing.assert_array_equal(matrix.to_floats(), gguf.dequantize(blocks, Type.MXFP4))
    assert matrix.panels.nbytes <= 1.025 * blocks.nbytes


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
    sizes |= {"num_hidden_layers": 1, "num_local_experts": 3}
    return save_tiny("mixtral", tmp_path_factory.mktemp("mixture"), **sizes)


def test_a_mixture_of_types_has_its_planned_size_and_the_same_answers_on_ranks(mixture, tmp_path):
    kinds = ["q5_k", "q3_k", "q2_k", "q5_1", "iq4_nl", "iq4_xs", "mxfp4", "iq2_s"]
    path = convert(mixture, tmp_path / "model.gguf", random_matrices(kinds))
    params = SamplingParams(seed=1, max_tokens=4, logprobs=3, ignore_eos=True)
    with LLM(path) as llm:
        [expected], setup = llm.generate([TOKENS], params), llm._service.setup
    assert setup.fingerprint.layouts.count("+") == len(kinds)
    assert read_shape(str(path), EngineOptions(), "auto").weight_bytes == setup.weight_bytes
    with LLM(path, tensor_parallel=2) as llm:
        assert llm.generate([TOKENS], params)[0].logprobs == expected.logprobs


def with_factors(folder, path, kind, edit=None):
    """Returns a file whose matrices have factors as llama.cpp writes them, and one of floats."""
    factors, rng = {}, np.random.default_rng(0)

    def encode(name, values):
        if not name.startswith("blk.") or "ffn_gate_inp" in name:
            return values, None
        factors[name] = rng.uniform(0.1, 1, values.shape[:-2] or 1).astype(np.float32)
        blocks = random_blocks(kind, values[..., 0].size, values.shape[-1])
        return blocks.reshape(*values.shape[:-1], -1), Type[kind.upper()]

    def add_factors(writer):
        for name, values in factors.items():
            writer.add_tensor(name.replace(".weight", ".scale"), edit(values) if edit else values)
            writer.add_tensor(name.replace(".weight", ".input_scale"), 3 * values)

    def multiplied(name, values):
        if name not in factors:
            return values, None
        blocks = random_blocks(kind, values[..., 0].size, values.shape[-1])
        weights = gguf.dequantize(blocks, Type[kind.upper()]).reshape(len(factors[name]), -1)
        return (weights * factors[name][:, None]).reshape(values.shape), None

    scaled = convert(folder, path / "scaled.gguf", encode, add_factors)
    return scaled, convert(folder, path / "floats.gguf", multiplied)


@pytest.mark.parametrize(("kind", "layout"), [("nvfp4", "table"), ("q4_0", "q8")])
def test_scale_tensors_multiply_their_matrices_and_experts(mixture, tmp_path, kind, layout):
    scaled, floats = with_factors(mixture, tmp_path, kind)
    expected = our_logits(floats, TOKENS)
    assert_same_bits(our_logits(scaled, TOKENS, weights="full"), expected)
    error_of_q8 = mean_kl(expected, our_logits(floats, TOKENS, weights="q8"))
    assert mean_kl(expected, our_logits(scaled, TOKENS)) < error_of_q8
    with LLM(scaled) as llm:
        assert llm._service.setup.fingerprint.layouts == ("+table" if layout == "table" else "")


def test_gemma_4_keeps_its_own_scale_tensors_beside_nvfp4(tmp_path):
    """Its converter multiplies the experts' factors into the router's scale for each expert."""
    folder = save_tiny("gemma4_text experts", tmp_path, moe_intermediate_size=64)

    def encode(as_floats, name, values):
        if "ffn_down_exps" not in name:
            return values, None
        blocks = random_blocks("nvfp4", values[..., 0].size, 64).reshape(*values.shape[:-1], -1)
        return (gguf.dequantize(blocks, Type.NVFP4), None) if as_floats else (blocks, Type.NVFP4)

    def add_input_scales(writer):
        for name, info in list(writer.tensors[0].items()):
            if name.endswith("ffn_down_exps.scale"):
                writer.add_tensor(name.replace(".scale", ".input_scale"), 2 * info.tensor)

    stored = convert(folder, tmp_path / "a.gguf", lambda *x: encode(False, *x), add_input_scales)
    floats = convert(folder, tmp_path / "b.gguf", lambda *x: encode(True, *x))
    assert_same_bits(our_logits(stored, TOKENS, weights="full"), our_logits(floats, TOKENS))


def test_scale_tensors_of_another_size_are_refused(mixture, tmp_path):
    scaled, _ = with_factors(mixture, tmp_path, "nvfp4", edit=lambda values: np.tile(values, 2))
    with pytest.raises(ModelError, match=r"\.scale in .* needs F32 of shape"):
        LLM(scaled)


def test_rotated_weights_are_refused(mixture, tmp_path):
    path = tmp_path / "model.gguf"
    convert(mixture, path, edit=lambda writer: writer.add_uint32("prism.hadamard.version", 1))
    with pytest.raises(ModelError, match="Hadamard"):
        LLM(path)


def test_answers_from_rounded_weights_are_not_mixed_with_exact_ones(mixture, tmp_path):
    def encode(name, values):
        if "attn_q" not in name:
            return values, None
        return random_blocks("q3_k", *values.shape), Type.Q3_K

    path, output = convert(mixture, tmp_path / "model.gguf", encode), tmp_path / "results.jsonl"
    with mock.patch.dict(KEPT):
        del KEPT["q3_k"]  # A type that is not kept is rounded to q8.
        with LLM(path) as llm:
            rounded = llm._service.setup.fingerprint
            settings = BatchRun(llm._service, output, RowReader()).results._settings
    line = json.dumps({"id": 1, "text": "a", "resume": {"format": 1, "settings": settings}})
    output.write_text(line)
    with LLM(path) as llm:
        exact = llm._service.setup.fingerprint
        with pytest.raises(FirstwordError, match="a release that rounded this model's weights"):
            BatchRun(llm._service, output, RowReader())
    assert output.read_text() == line
    assert replace(exact, layouts="") == rounded
    assert str(exact) != str(rounded) and exact.partial != rounded.partial
