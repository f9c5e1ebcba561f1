"""Tiny checkpoints whose weights are the same on every machine and with any library version.

data/checkpoints.json holds each one's config and tensor shapes, as transformers saves them. The
weights are integers from a hash, scaled by arithmetic that is exact in float32.
"""

import hashlib
import itertools
import json
import math
import re
import shutil
import struct
from pathlib import Path

import gguf
import numpy as np

from support.gguf_files import convert

DATA = Path(__file__).parent / "data"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKPOINTS = json.loads((DATA / "checkpoints.json").read_text())
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

# For each GGUF type, where a block's f16 scales start and the signed power of two that each is
# near. Every other bit of a block may be arbitrary.
GGUF_SCALES = {
    "Q8_0": {0: 2**-10},
    "Q4_0": {0: 2**-6},
    "Q4_1": {0: 2**-6, 2: -(2**-3)},
    "Q5_0": {0: 2**-7},
    "Q4_K": {0: 2**-11, 2: 2**-8},
    "Q6_K": {208: 2**-14},
}


def _hashed(label, count, dtype):
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(size), dtype)


def hashed_tokens(label, count, vocab_size):
    """Returns token ids that follow from the label alone, without the first four special ones."""
    return [4 + number % (vocab_size - 4) for number in _hashed(label, count, "<u4").tolist()]


def _expand(pattern):
    """Yields "a.0.b" and "a.1.b" for the pattern "a.{0,1}.b"."""
    parts = [part.split(",") for part in re.split("[{}]", pattern)]
    return map("".join, itertools.product(*parts))


def _weights(name, shape, is_gain):
    """Weights are large, so that attention is sharp and a wrong position or scale shows."""
    uniform = _hashed(name, math.prod(shape), "<i2").reshape(shape) / 2**15
    if name.endswith("A_log"):  # from heads that remember far back to those that forget
        return uniform * 3.5 - 2.5
    return uniform * 0.3125 + (1 if is_gain else 0)


def save_checkpoint(name, folder, stored_as="F32"):
    """Writes the checkpoint of this name into the folder, with F32 or F16 tensors."""
    checkpoint, header, data = CHECKPOINTS[name], {}, b""
    for group in ("gains", "others"):
        for pattern, shape in checkpoint[group].items():
            for tensor in _expand(pattern):
                values = _weights(tensor, shape, is_gain=group == "gains").astype("<f4")
                stored = values.astype({"F32": "<f4", "F16": "<f2"}[stored_as]).tobytes()
                offsets = [len(data), len(data) + len(stored)]
                header[tensor] = {"dtype": stored_as, "shape": shape, "data_offsets": offsets}
                data += stored
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "config.json").write_text(json.dumps(checkpoint["config"]))
    shutil.copy(DATA / "tokenizer.json", folder)
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def save_gguf(kind, folder):
    """Writes a Llama whose matrices are hashed blocks of this GGUF type, and returns its path."""
    raw_type = gguf.GGMLQuantizationType[kind]
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[raw_type]

    def encode(name, values):
        size = values.size // block_weights * block_bytes
        blocks = _hashed(name, size, "u1").reshape(-1, block_bytes).copy()
        for start, scale in GGUF_SCALES[kind].items():
            sign_and_exponent = struct.pack("<e", scale)[1]
            blocks[:, start + 1] = blocks[:, start + 1] & 0b11 | sign_and_exponent
        return blocks.reshape(len(values), -1), raw_type

    return convert(save_checkpoint("llama wide", folder), folder / "model.gguf", encode)
