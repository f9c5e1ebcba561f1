"""Names everything that shapes a model's logits, so that equal names mean equal bits.

Batch results record a fingerprint, so it is made from what the model's files say, and never from
how this release holds it in memory.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from firstword.graph.graph import Graph
from firstword.graph.ops.rows import Angles


@dataclass(frozen=True, kw_only=True)
class Fingerprint:
    first_rows: str  # a hash of the first row of each tensor
    contents: str  # a hash of all the rows, and of the settings
    formats: str  # of the weights and the KV, and any calibration text

    def __str__(self) -> str:
        return f"fw-{self.first_rows}{self.contents}-{self.formats}"

    @property
    def partial(self) -> str:
        """The form without `contents`, which the rows of older batch results carry."""
        return f"fw-{self.first_rows}-{self.formats}"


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
