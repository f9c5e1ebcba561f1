"""Safetensors checkpoints whose config says that the weights are quantized.

Such a checkpoint keeps a matrix's codes and its scales in two tensors. Each pair is presented as
one tensor: FP8 as the f32 weights that it stands for, and MXFP4 in GGUF's quantization blocks.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

import numpy as np

from firstword.arrays import Bytes, Floats
from firstword.checkpoint.tensors import StoredTensor
from firstword.errors import ModelError
from firstword.graph.layouts import FLOAT_LAYOUTS
from firstword.graph.packed import widen
from firstword.graph.weights import Matrix

# These scales serve only to round activations, keys or values to FP8, which we never do.
_UNUSED_SCALES = re.compile(r".*[._](activation_scale|input_scale(_ub)?|(q|k|v|kv|prob)_scale)")


@dataclass(frozen=True)
class _Scheme:
    kind: Literal["fp8", "mxfp4"]
    block: tuple[int, int] = (1, 1)  # the rows and columns that share a scale, if it has blocks


def require_readable(config: Mapping[str, Any], origin: str) -> None:
    _scheme_of(config, origin)


def expected_types(
    config: Mapping[str, Any], origin: str, float_type: str
) -> Callable[[Matrix], str]:
    """Returns a function that predicts a matrix's stored type from the config alone."""
    scheme = _scheme_of(config, origin)
    if scheme is None:
        return lambda _: float_type
    marker, quantized = (".experts.", "mxfp4") if scheme.kind == "mxfp4" else (".layers.", "f32")
    return lambda matrix: (
        quantized if marker in matrix.name and not matrix.keep_floats else float_type
    )


def join_scales(
    stored: Mapping[str, StoredTensor], config: Mapping[str, Any], origin: str
) -> dict[str, StoredTensor]:
    """Joins codes to their scales. A scale without codes is left, to be refused as surplus."""
    scheme, tensors = _scheme_of(config, origin), dict(stored)
    if scheme is None:
        return tensors

    def take_scales(codes: StoredTensor, *names: str) -> StoredTensor:
        for name in names:
            if name in tensors:
                return tensors.pop(name)
        raise ModelError(f"{codes.where} lacks its scales, {names[0]}. Download the model again.")

    for name, tensor in stored.items():
        if scheme.kind == "mxfp4" and name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            joined = _mxfp4(stem, tensors.pop(name), take_scales(tensor, f"{stem}_scales"))
            if tensors.setdefault(stem, joined) is not joined:
                raise ModelError(f"{tensor.where} is also stored as {stem}. The file is damaged.")
        elif scheme.kind == "fp8" and tensor.type in _FP8_VALUES:
            # Despite its name, weight_scale_inv multiplies too.
            scales = take_scales(tensor, f"{name}_scale_inv", f"{name}_scale")
            tensors[name] = _fp8(tensor, scales, scheme.block)
        elif scheme.kind == "fp8" and _UNUSED_SCALES.fullmatch(name):
            del tensors[name]
    return tensors


def _scheme_of(config: Mapping[str, Any], origin: str) -> _Scheme | None:
    for values in (config, config.get("text_config")):
        if not isinstance(values, dict):
            continue
        if settings := values.get("quantization_config") or values.get("quantization"):
            return _read_scheme(settings if isinstance(settings, dict) else {}, origin)
    return None


def _read_scheme(settings: dict[str, Any], origin: str) -> _Scheme:
    # Older releases of NVIDIA's ModelOpt name only their algorithm.
    algorithm = settings.get("quant_algo")
    method = settings.get("quant_method") or ("modelopt" if algorithm else "an unknown method")

    def refuse(detail: str = "") -> NoReturn:
        raise ModelError(
            f"{origin}: weights quantized with {method!r}{detail} cannot be read. Use a GGUF file "
            "of this model, or its unquantized original with --weights q8 or q4."
        )

    if method == "mxfp4":
        return _Scheme("mxfp4")
    if method == "modelopt":
        if algorithm != "FP8":
            refuse(f" and the algorithm {algorithm!r}")
        return _Scheme("fp8")
    if method in ("fp8", "fbgemm_fp8"):
        blocks = [settings.get("weight_block_size")]
    elif method == "compressed-tensors":
        try:
            if obstacle := _beyond_fp8(settings):
                refuse(f" and {obstacle}")
            groups = settings["config_groups"].values()
            blocks = [group["weights"].get("block_structure") for group in groups]
        except (LookupError, TypeError, AttributeError):
            refuse(" and no scheme for them")
    else:
        refuse()
    block = next(filter(None, blocks), [1, 1])
    is_valid = isinstance(block, list) and [type(n) is int and n > 0 for n in block] == [True] * 2
    if not is_valid or any(other and other != block for other in blocks):
        refuse(f" in blocks of {', '.join(map(str, blocks))}")
    return _Scheme("fp8", (block[0], block[1]))


def _beyond_fp8(settings: dict[str, Any]) -> str | None:
    """Names what a compressed-tensors checkpoint does to its weights besides scaled FP8."""
    if settings["format"] not in ("float-quantized", "naive-quantized"):
        return f"the format {settings['format']!r}"
    if settings.get("transform_config"):  # Its activations would have to be rotated too.
        return "a transform_config"
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "a sparsity_config"
    for group in settings["config_groups"].values():
        weights = group["weights"]
        if (weights["type"], weights["num_bits"]) != ("float", 8):
            return f"the type {weights['type']}{weights['num_bits']}"
        if weights["strategy"] not in ("tensor", "channel", "block"):
            return f"the strategy {weights['strategy']!r}"
        if not weights.get("symmetric", True):
            return "zero points"
    return None


def _misfit(codes: StoredTensor, scales: StoredTensor) -> ModelError:
    return ModelError(
        f"{scales.where} is {scales.type.upper()} of shape {list(scales.shape)}, which does not "
        f"fit {codes.type.upper()} codes of shape {list(codes.shape)}. Check that the config "
        "belongs to these weights."
    )


def _fp8_values() -> dict[str, Floats]:
    """Returns what each of the 256 bytes stands for, in both kinds of FP8."""
    codes = np.arange(256, dtype=np.uint16)
    # E5M2 is the top byte of an f16. E4M3 fits one too, with an exponent that is 8 too small.
    e5m2 = (codes << 8).view(np.float16).astype(np.float32)
    e4m3 = (codes >> 7 << 15 | (codes & 127) << 7).view(np.float16).astype(np.float32) * 256
    e4m3[codes & 127 == 127] = np.nan
    return {"f8_e4m3": e4m3, "f8_e5m2": e5m2}


_FP8_VALUES = _fp8_values()


def _fp8(codes: StoredTensor, scales: StoredTensor, block: tuple[int, int]) -> StoredTensor:
    """Presents FP8 codes as f32. An axis has one scale, or one for each weight or each block."""
    rank = len(codes.shape)
    grid = (1,) * rank if math.prod(scales.shape) == 1 else scales.shape
    grid += (1,) * (rank - len(grid))
    if rank not in (2, 3) or len(grid) != rank or 0 in codes.shape:
        raise _misfit(codes, scales)
    # A single matrix counts as a stack of one.
    shape, grid = (1, *codes.shape)[-3:], (1, *grid)[-3:]
    spans = []
    for size, count, edge in zip(shape, grid, (1, *block), strict=True):
        span = {-(-size // edge): edge, size: 1, 1: size}.get(count)
        if span is None or scales.type not in FLOAT_LAYOUTS:
            raise _misfit(codes, scales)
        spans.append(span)
    sources = codes.tall, replace(scales, shape=(grid[0] * grid[1], grid[2]))
    view = _ScaledFP8(sources, matrix_rows=shape[1], spans=(spans[0], spans[1], spans[2]))
    return replace(codes.viewed(view, codes.shape, 4 * shape[2]), type="f32")


@dataclass(frozen=True)
class _ScaledFP8:
    sources: tuple[StoredTensor, StoredTensor]
    matrix_rows: int
    spans: tuple[int, int, int]  # the matrices, rows and columns that share a scale

    def read(self, first_row: int, rows: int) -> Bytes:
        (codes, scales), (matrix_span, row_span, column_span) = self.sources, self.spans
        matrix, row = np.divmod(np.arange(first_row, first_row + rows), self.matrix_rows)
        scale_rows = matrix // matrix_span * -(-self.matrix_rows // row_span) + row // row_span
        first, last = int(scale_rows.min()), int(scale_rows.max())
        factors = widen(scales.read(first, last - first + 1), scales.type)[scale_rows - first]
        weights = _FP8_VALUES[codes.type].take(codes.read(first_row, rows))
        with np.errstate(all="ignore"):  # packing reports values that are not finite
            weights *= np.repeat(factors, column_span, axis=1)[:, : weights.shape[1]]
        return weights.view(np.uint8)


def _mxfp4(name: str, blocks: StoredTensor, scales: StoredTensor) -> StoredTensor:
    """Joins codes of [expert, output, group, 16 bytes] to scales of [expert, output, group]."""
    fits = len(scales.shape) == 3 and blocks.shape == (*scales.shape, 16) and blocks.nbytes
    if not fits or (blocks.type, scales.type) != ("u8", "u8"):
        raise _misfit(blocks, scales)
    experts, rows, groups = scales.shape
    view = _MXFP4Blocks((replace(blocks, shape=(experts * rows, 16 * groups)), scales.tall))
    joined = blocks.viewed(view, (experts, rows, 32 * groups), 17 * groups)
    return replace(joined, name=name, type="mxfp4", converted=True)


@dataclass(frozen=True)
class _MXFP4Blocks:
    sources: tuple[StoredTensor, StoredTensor]

    def read(self, first_row: int, rows: int) -> Bytes:
        """Repacks the codes. A byte holds two neighbours here, and codes i and i + 16 in GGUF."""
        pairs, exponents = (source.read(first_row, rows) for source in self.sources)
        halves = pairs.reshape(-1, 2, 8)
        first, second = halves[:, 0].copy().view("<u8"), halves[:, 1].copy().view("<u8")
        low_nibbles = np.uint64(0x0F0F0F0F0F0F0F0F)
        even = first & low_nibbles | (second & low_nibbles) << 4
        odd = first >> 4 & low_nibbles | second & ~low_nibbles
        blocks = np.empty((len(halves), 17), np.uint8)
        blocks[:, 0] = exponents.ravel()
        blocks[:, 1::2], blocks[:, 2::2] = even.view(np.uint8), odd.view(np.uint8)
        return blocks.reshape(rows, -1)
