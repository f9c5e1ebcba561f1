"""Hashes all that shapes a text's logits, so that equal fingerprints mean bit-identical output.

Batch results record a fingerprint, so it is made from what the model's files say, and never from
how this release holds it in memory. A vision tower is read only at the first image, so it has a
fingerprint of its own, which is part of each image's hash.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from firstword.graph.graph import Graph
from firstword.graph.ops.rows import Angles

# Fingerprints name every layout but these. Older releases rounded the other types to q8, so their
# batch results have other logits, and must not have the same fingerprint.
_UNNAMED_LAYOUTS = {"f32", "f16", "bf16", "q8", "q6k", "q5", "q4", "q4_offset", "q4k"}


@dataclass(frozen=True, kw_only=True)
class Fingerprint:
    first_rows: str  # a hash of the first row of each tensor
    contents: str  # a hash of all the rows, and of the settings
    formats: str  # of the weights and the KV, and any calibration text
    layouts: str = ""  # of the weights, as `describe_layouts` names them

    def __str__(self) -> str:
        return f"fw-{self.first_rows}{self.contents}-{self.formats}{self.layouts}"

    @property
    def partial(self) -> str:
        """The form without `contents`, which the rows of older batch results carry."""
        return f"fw-{self.first_rows}-{self.formats}{self.layouts}"


def digest_contents(all_rows: bytes, stored_settings: dict[str, Any], graph: Graph) -> str:
    # Settings do not fix RoPE's frequencies: GGUF keeps their factors in tensors, and LongRoPE
    # chooses them by --max-context.
    ropes = sorted({op.frequencies for op, _ in graph.calls_of(Angles)})
    text = json.dumps([all_rows.hex(), stored_settings, ropes], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def describe_formats(weight_format: str, kv_format: str, calibration_text: str | None) -> str:
    formats = f"{weight_format}-{kv_format}"
    if calibration_text is not None:
        formats += "-" + hashlib.sha256(calibration_text.encode()).hexdigest()[:8]
    return formats


def describe_layouts(layouts: Iterable[str]) -> str:
    return "".join(f"+{layout}" for layout in sorted(set(layouts) - _UNNAMED_LAYOUTS))
