"""Gives a text model's tensors one set of names, however the checkpoint names or stacks them."""

import re
from collections.abc import Iterator, Mapping, Sequence

from firstword.checkpoint.tensor_rules import Rule
from firstword.checkpoint.tensors import StoredTensor
from firstword.errors import ModelError

# Vision towers, audio towers and multi-token prediction layers are not used.
_NOT_TEXT = re.compile(
    r"(model\.)?(vision_\w+|visual|audio_tower|embed_(vision|audio)|multi_modal_projector|mtp)\."
)
_RENAMED = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^language_model\.(?=model\.|lm_head\.)", ""),
        (r"^model\.(language_model\.)+", "model."),
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.w1\.weight$", ".gate_proj.weight"),
        (r"\.w2\.weight$", ".down_proj.weight"),
        (r"\.w3\.weight$", ".up_proj.weight"),
    )
]
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|gate|up|down)_proj(\.weight)?")
_MAX_PARTS = 1 << 18


def text_tensors(
    stored: Mapping[str, StoredTensor], rules: Sequence[Rule] = ()
) -> dict[str, StoredTensor]:
    """Returns the tensors as a text-only checkpoint would name them, with experts unstacked."""
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in stored.items():
        if _NOT_TEXT.match(name):
            continue
        for pattern, replacement in _RENAMED:
            name = pattern.sub(replacement, name)
        parts = [(name, tensor)]
        for rule in rules:
            parts = [item for each in parts for item in rule(*each).items()]
        for key, part in (item for each in parts for item in _unstacked(*each)):
            if tensors.setdefault(key, part) is not part or len(tensors) > _MAX_PARTS:
                raise ModelError(f"{tensor.where} is one tensor too many. The file is damaged.")
    return tensors


def _unstacked(name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """Splits an [expert, row, column] tensor into a matrix for each expert and projection.

    Any other tensor is yielded as it is.
    """
    match = _STACKED.fullmatch(name)
    kinds = match[2].split("_") if match else []
    if not match or len(tensor.shape) != 3 or 0 in tensor.shape or tensor.shape[1] % len(kinds):
        yield name, tensor
        return
    experts, rows = tensor.shape[0], tensor.shape[1] // len(kinds)
    for index in range(experts * len(kinds)):
        expert, kind = divmod(index, len(kinds))
        yield f"{match[1]}.{expert}.{kinds[kind]}_proj.weight", tensor.part(index * rows, rows)
