"""Compares JSON with the release's, and allows for fields that later versions add."""

import functools
import json

from release.models import DATA

# Clients branch on the values of these fields, so the values are part of a shape.
_ENUMERATIONS = {"object", "type", "role", "status", "finish_reason", "reason", "code", "param"}
# The keys of these objects are data, such as tokens or names of operations, and not fields.
_MAPPINGS = (".logprobs.top_logprobs[]", ".seconds_by_operation")
_TYPES = {bool: "boolean", int: "number", float: "number", str: "string"}


def assert_contains(got, expected, path=""):
    """Asserts that two JSON values are equal, except that objects in `got` may have more keys."""
    if isinstance(expected, dict):
        assert isinstance(got, dict) and expected.keys() <= got.keys(), path
        for key in expected:
            assert_contains(got[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list):
        assert isinstance(got, list) and len(got) == len(expected), path
        for index, item in enumerate(expected):
            assert_contains(got[index], item, f"{path}[{index}]")
    else:
        assert got == expected, path


def shape_of(value, path=""):
    """Returns the path of every field, with its type, as in ".choices[].index: number"."""
    if isinstance(value, dict) and path.endswith(_MAPPINGS):
        return {path}.union(*(shape_of(item, f"{path}.*") for item in value.values()))
    if isinstance(value, dict):
        # Events of different types have different fields.
        kind = value.get("type")
        inside = f"{path}({kind})" if path.endswith("[]") and isinstance(kind, str) else path
        fields = (shape_of(item, f"{inside}.{key}") for key, item in value.items())
        return {path}.union(*fields)
    if isinstance(value, list):
        return {path}.union(*(shape_of(item, f"{path}[]") for item in value))
    if value is None:
        return {path}
    if isinstance(value, str) and path.rpartition(".")[2] in _ENUMERATIONS:
        return {path, f"{path} = {value}"}
    return {path, f"{path}: {_TYPES[type(value)]}"}


@functools.cache
def _recorded_shapes():
    return json.loads((DATA / "shapes.json").read_text())


def assert_shape(name, value):
    """Asserts that the value has every field that data/shapes.json records under this name."""
    assert sorted(set(_recorded_shapes()[name]) - shape_of(value)) == []
