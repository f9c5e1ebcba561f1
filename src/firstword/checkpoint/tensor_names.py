"""Gives a model's tensors one set of names, however the checkpoint names or stacks them."""

import re
from collections.abc import Iterator, Mapping, Sequence

from firstword.checkpoint.tensor_rules import Rule
from firstword.checkpoint.tensors import StoredTensor
from firstword.errors import ModelError

_TOWER = re.compile(r"(model\.)?(vision_\w+|visual|embed_vision|multi_modal_projector|connector)\.")
_UNUSED = re.compile(r"(model\.)?(audio_tower|embed_audio|mtp)\.")  # mtp is multi-token prediction
_RENAMED = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^language_model\.(?=model\.|lm_head\.)", ""),
        (r"^model\.(language_model\.|text_model\.)+", "model."),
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
        if _TOWER.match(name) or _UNUSED.match(name):
            continue
        for pattern, replacement in _RENAMED:
            name = pattern.sub(replacement, name)
        parts = _by_rules(name, tensor, rules)
        for key, part in (item for each in parts for item in _unstacked(*each)):
            if tensors.setdefault(key, part) is not part or len(tensors) > _MAX_PARTS:
                raise ModelError(f"{tensor.where} is one tensor too many. The file is damaged.")
    return tensors


def tower_tensors(
    stored: Mapping[str, StoredTensor], rules: Sequence[Rule]
) -> dict[str, StoredTensor]:
    """Returns the tensors of the vision tower and its projector, without the prefix "model."."""
    own = ((name.removeprefix("model."), t) for name, t in stored.items() if _TOWER.match(name))
    return dict(part for each in own for part in _by_rules(*each, rules))


def _by_rules(
    name: str, tensor: StoredTensor, rules: Sequence[Rule]
) -> list[tuple[str, StoredTensor]]:
    parts = [(name, tensor)]
    for rule in rules:
        parts = [item for each in parts for item in rule(*each).items()]
    return parts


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
