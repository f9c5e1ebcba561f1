"""Pairs the weights that a model needs with the tensors that a checkpoint has."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from firstword.checkpoint.tensor_names import text_tensors, tower_tensors
from firstword.checkpoint.tensor_rules import Rule
from firstword.checkpoint.tensors import StoredTensor
from firstword.errors import ModelError
from firstword.graph.weights import Matrix, Weight


@dataclass(frozen=True)
class Naming:
    """The ways in which a family's checkpoints differ without being wrong."""

    optional_prefix: str = ""
    # A weight may be stored under its alias, instead of or as well as under its own name.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # Tensors that match this pattern are ignored. Some versions of transformers saved buffers.
    unused: str = ""
    rules: Sequence[Rule] = ()
    of_tower: bool = False  # The vision tower's tensors are matched, and not the text model's.


def match_tensors(
    needed: Iterable[Weight], stored: Mapping[str, StoredTensor], naming: Naming, model: str
) -> dict[Weight, StoredTensor]:
    """Finds the stored tensor for each needed weight.

    A missing, misshapen or surplus tensor is an error, because it means that the config describes
    another model than the weights do.
    """
    select = tower_tensors if naming.of_tower else text_tensors
    stored, matched = select(stored, naming.rules), {}
    expected_names: set[str] = set()
    for weight in needed:
        names = [weight.name, weight.name.removeprefix(naming.optional_prefix)]
        if weight.name in naming.aliases:
            names.append(naming.aliases[weight.name])
        expected_names.update(names)
        tensor = next((stored[name] for name in names if name in stored), None)
        if tensor is None:
            raise ModelError(
                f"{model} lacks the tensor {weight.name}. Check that its config belongs to these "
                "weights and that the download is whole."
            )
        transposed = isinstance(weight, Matrix) and weight.transposed and not tensor.converted
        shape = weight.stored_shape[::-1] if transposed else weight.stored_shape
        # Ignore axes of length one: a convolution's filter has an extra one, and a matrix of one
        # row may be stored as a vector.
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise ModelError(
                f"{tensor.where} has shape {list(tensor.shape)}, but the config "
                f"needs {list(shape)}. Check that they belong together."
            )
        matched[weight] = tensor if tensor.shape == shape else replace(tensor, shape=shape)
    for name in stored:
        if name not in expected_names and not re.fullmatch(naming.unused, name):
            raise ModelError(
                f"{stored[name].path} has a tensor {name!r} that the config has no place for. "
                "Check that they belong together."
            )
    return matched
