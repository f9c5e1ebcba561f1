"""Pairs the weights that a model needs with the tensors that a checkpoint has."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from firstword.checkpoint.spelling import text_tensors
from firstword.checkpoint.tensors import StoredTensor
from firstword.errors import ModelError
from firstword.ops.interface import Matrix, Weight


@dataclass(frozen=True)
class Naming:
    """The ways in which a family's checkpoints differ without being wrong."""

    optional_prefix: str = ""
    aliases: Mapping[str, str] = field(default_factory=dict)  # stands in for, or repeats, a tensor
    unused: str = ""  # a pattern for buffers that some versions of transformers saved


def match_tensors(
    needed: Iterable[Weight], stored: Mapping[str, StoredTensor], naming: Naming, model: str
) -> dict[Weight, StoredTensor]:
    """Refuses missing, misshapen and surplus tensors: any would mean another model."""
    stored, matched = text_tensors(stored), {}
    spellings: set[str] = set()
    for weight in needed:
        names = [weight.name, weight.name.removeprefix(naming.optional_prefix)]
        names += [naming.aliases[weight.name]] if weight.name in naming.aliases else []
        spellings.update(names)
        tensor = next((stored[name] for name in names if name in stored), None)
        if tensor is None:
            raise ModelError(
                f"{model} lacks the tensor {weight.name}. Check that its config belongs to these "
                "weights and that the download is whole."
            )
        transposed = isinstance(weight, Matrix) and weight.transposed and not tensor.converted
        shape = weight.stored_shape[::-1] if transposed else weight.stored_shape
        # A filter has an axis of one, and a matrix of one row may have lost its own.
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise ModelError(
                f"{tensor.where} has shape {list(tensor.shape)}, but the config "
                f"needs {list(shape)}. Check that they belong together."
            )
        matched[weight] = tensor if tensor.shape == shape else replace(tensor, shape=shape)
    for name in stored:
        if name not in spellings and not re.fullmatch(naming.unused, name):
            raise ModelError(
                f"{stored[name].path} has a tensor {name!r} that the config has no place for. "
                "Check that they belong together."
            )
    return matched
