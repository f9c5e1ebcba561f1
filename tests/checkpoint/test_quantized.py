"""FP8 and MXFP4 safetensors give the weights that torch and transformers make of them."""

import json

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from firstword import LLM, ModelError
from firstword.checkpoint.quantized import join_scales, require_readable
from firstword.checkpoint.safetensors import read_header
from firstword.checkpoint.tensors import by_name
from firstword.config import EngineOptions
from firstword.insight.shapes import read_shape
from support.checkpoints import copy_of, edit_json, save_tiny
from support.logits import assert_same_bits, mean_kl, our_logits, random_tokens, their_logits

pytestmark = pytest.mark.slow

TOKENS = random_tokens(30)
FP8, MXFP4 = {"quant_method": "fp8"}, {"quant_method": "mxfp4"}
E4M3 = torch.float8_e4m3fn


def compressed(strategy, **changes):
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": strategy}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights | changes}}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": groups,
    }


def joined(folder, tensors, settings):
    save_file(tensors, folder / "model.safetensors")
    stored = by_name(read_header(folder / "model.safetensors"))
    return join_scales(stored, {"quantization_config": settings}, "config.json")


def spread(scales, block, shape):
    """Gives each weight its scale. The last block of a row or a column may be short."""
    whole = torch.kron(scales.float(), torch.ones(block))
    return whole[..., : shape[-2], : shape[-1]]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    return save_tiny("qwen3", tmp_path_factory.mktemp("original"), **sizes)


def as_fp8(original, folder, settings, scale_name, block, unused=()):
    """Returns an FP8 copy of a model, and a float copy with the same weights. 0 is a whole axis."""
    quantized, floats = copy_of(original, folder / "fp8"), copy_of(original, folder / "floats")
    stored = load_file(original / "model.safetensors")
    exact = dict(stored)
    torch.manual_seed(0)
    for name, weight in list(stored.items()):
        if name.endswith("_proj.weight"):
            edges = [edge or size for edge, size in zip(block, weight.shape, strict=True)]
            grid = [-(-size // edge) for edge, size in zip(edges, weight.shape, strict=True)]
            scales = (0.003 + 0.01 * torch.rand(grid)).bfloat16()
            stored[name] = (weight / spread(scales, edges, weight.shape)).to(E4M3)
            exact[name] = stored[name].float() * spread(scales, edges, weight.shape)
            stem = name.removesuffix("weight")
            stored[stem + scale_name] = scales if any(block) else scales.squeeze()
            stored |= {stem + each: torch.tensor(0.3) for each in unused}
    save_file(stored, quantized / "model.safetensors")
    save_file(exact, floats / "model.safetensors")
    edit_json(quantized / "config.json", quantization_config=settings)
    return quantized, floats


STATIC = FP8 | {"activation_scheme": "static", "weight_block_size": None}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}
KINDS = {
    "blocks": (FP8 | {"weight_block_size": [32, 16]}, "weight_scale_inv", (32, 16)),
    "tensors": (STATIC, "weight_scale_inv", (0, 0), ["activation_scale"]),
    "short blocks": (FP8 | {"weight_block_size": [48, 40]}, "weight_scale_inv", (48, 40)),
    "input scales": (STATIC, "weight_scale", (0, 0), ["input_scale", "k_scale"]),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, "weight_scale", (1, 0), ["input_scale_ub"]),
    "modelopt": (MODELOPT, "weight_scale", (0, 0), ["input_scale", "k_scale"]),
    "compressed rows": (compressed("channel"), "weight_scale", (1, 0)),
    "compressed tensors": (compressed("tensor"), "weight_scale", (0, 0), ["input_scale"]),
    "compressed blocks": (compressed("block", block_structure=[16, 32]), "weight_scale", (16, 32)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_fp8_runs_as_q8_of_its_weights(original, tmp_path, kind):
    quantized, floats = as_fp8(original, tmp_path, *KINDS[kind])
    assert_same_bits(our_logits(quantized, TOKENS), our_logits(floats, TOKENS, weights="q8"))


def test_modelopt_settings_may_be_in_a_file_of_their_own(original, tmp_path):
    quantized, floats = as_fp8(original, tmp_path, *KINDS["modelopt"])
    edit_json(quantized / "config.json", ["quantization_config"])
    path = quantized / "hf_quant_config.json"
    path.write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert_same_bits(our_logits(quantized, TOKENS), our_logits(floats, TOKENS, weights="q8"))
    edit_json(path, quantization={"quant_algo": "MIXED_PRECISION"})
    with pytest.raises(ModelError, match=r"MIXED_PRECISION.*GGUF"):
        LLM(quantized)


@pytest.mark.parametrize("kind", ["blocks", "tensors"])
def test_fp8_gives_the_logits_of_transformers(original, tmp_path, kind):
    quantized, _ = as_fp8(original, tmp_path, *KINDS[kind])
    ours = our_logits(quantized, TOKENS, weights="full")
    assert mean_kl(their_logits(quantized, TOKENS), ours) < 1e-5
    with LLM(quantized) as llm:
        planned = read_shape(str(quantized), EngineOptions(), "auto")
        assert planned.weight_bytes == llm._service.setup.weight_bytes


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2])
@pytest.mark.parametrize(("grid", "block"), [((2, 3, 4), (3, 5)), ((2, 1, 1), (8, 16))])
def test_every_fp8_code_in_a_stack_of_experts(tmp_path, dtype, grid, block):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype).reshape(2, 8, 16)
    scales, settings = torch.rand(grid), FP8 | {"weight_block_size": [3, 5]}
    [ours] = joined(tmp_path, {"w": codes, "w_scale_inv": scales}, settings).values()
    expected = (codes.float() * spread(scales, block, codes.shape)).numpy()
    np.testing.assert_array_equal(ours.read().view(np.float32).reshape(ours.shape), expected)
    swapped = ours.part(8, 8).transposed().rows_at([9, 2])
    np.testing.assert_array_equal(swapped.read().view(np.float32), expected[1].T[[9, 2]])


def test_mxfp4_experts_become_ggufs_blocks(tmp_path):
    blocks = torch.randint(256, (3, 10, 90, 16), dtype=torch.uint8)
    scales = torch.randint(110, 135, blocks.shape[:-1], dtype=torch.uint8)
    name = "model.layers.0.mlp.experts.gate_up_proj"
    tensors = joined(tmp_path, {f"{name}_blocks": blocks, f"{name}_scales": scales}, MXFP4)
    [(key, ours)] = tensors.items()
    assert (key, ours.type, ours.shape, ours.converted) == (name, "mxfp4", (3, 10, 2880), True)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT.numpy()
    for tensor, rows in (
        (ours.tall, slice(None)),
        (ours.rows_at(range(11, 20, 2)), np.s_[11:20:2]),
    ):
        weights = gguf.dequantize(tensor.read(), gguf.GGMLQuantizationType.MXFP4)
        np.testing.assert_array_equal(weights, expected.reshape(30, -1)[rows])


def test_mxfp4_experts_run_as_stored_and_plan_knows_their_size(tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 1}
    folder = save_tiny("qwen3_moe", tmp_path / "floats", **sizes)
    quantized = copy_of(folder, tmp_path)
    experts = json.loads((folder / "config.json").read_text())["num_local_experts"]
    stored = {
        k: v for k, v in load_file(folder / "model.safetensors").items() if "experts" not in k
    }
    exact = dict(stored)
    torch.manual_seed(0)
    for projection, rows in (("gate_up_proj", 256), ("down_proj", 128)):
        name = f"model.layers.0.mlp.experts.{projection}"
        blocks = torch.randint(256, (experts, rows, 4, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        exact[name] = convert_moe_packed_tensors(
            blocks, scales, dtype=torch.float32
        ).mT.contiguous()
    save_file(stored, quantized / "model.safetensors")
    save_file(exact, folder / "model.safetensors")
    edit_json(quantized / "config.json", quantization_config=MXFP4)

    expected = our_logits(folder, TOKENS, weights="full")
    assert_same_bits(our_logits(quantized, TOKENS, weights="full"), expected)
    error_of_q8 = mean_kl(expected, our_logits(folder, TOKENS))
    assert mean_kl(expected, our_logits(quantized, TOKENS)) < 2 * error_of_q8
    planned = read_shape(str(quantized), EngineOptions(), "auto")
    assert {v for k, v in planned.layouts.items() if ".experts." in k.name} == {"mxfp4"}
    with LLM(quantized) as llm:
        assert planned.weight_bytes == llm._service.setup.weight_bytes


CODES, BYTES = torch.zeros(8, 16, dtype=E4M3), torch.zeros(2, 4, 3, 16, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        (FP8, {"w": CODES}, "lacks its scales, w_scale_inv"),
        (FP8, {"w": CODES, "w_scale_inv": torch.ones(2, 2)}, r"\[2, 2\], which does not fit"),
        (FP8, {"w": CODES, "w_scale": torch.ones(3)}, "does not fit"),
        (FP8, {"w": CODES, "w_scale_inv": torch.ones(8, 1, dtype=torch.uint8)}, "U8 of shape"),
        (MXFP4, {"w_blocks": BYTES}, "lacks its scales, w_scales"),
        (MXFP4, {"w_blocks": BYTES, "w_scales": BYTES[:, :3, :, 0].clone()}, "does not fit"),
    ],
)
def test_codes_without_fitting_scales_are_refused(tmp_path, settings, tensors, cause):
    with pytest.raises(ModelError, match=cause):
        joined(tmp_path, tensors, settings)


def test_a_scale_beside_weights_that_are_not_fp8_is_refused(original, tmp_path):
    quantized, floats = as_fp8(original, tmp_path, *KINDS["blocks"])
    both = load_file(quantized / "model.safetensors") | load_file(floats / "model.safetensors")
    save_file(both, quantized / "model.safetensors")
    with pytest.raises(ModelError, match=r"weight_scale_inv.*no place"):
        LLM(quantized)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        (FP8 | {"weight_block_size": [0, 128]}, r"blocks of \[0, 128\]"),
        ({"quant_algo": "NVFP4"}, "'modelopt'.*'NVFP4'"),
        (compressed("channel", type="int"), "int8"),
        (compressed("group"), "'group'"),
        (compressed("tensor", symmetric=False), "zero points"),
        (compressed("channel") | {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        (compressed("channel") | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed("channel") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
    ],
)
def test_other_schemes_are_refused_by_name(settings, cause):
    with pytest.raises(ModelError, match=f"{cause}.*GGUF"):
        require_readable({"text_config": {"quantization_config": settings}}, "config.json")
