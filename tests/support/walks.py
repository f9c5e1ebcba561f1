"""Compiles a schema over a vocabulary of single bytes, and draws random texts from its grammar."""

import functools
import json

import jsonschema
import numpy as np
from referencing import Registry

from firstword.structured.grammars import Compiler
from firstword.structured.lark import Lark
from firstword.structured.schema import prepared, read_schema
from firstword.structured.vocabulary import GrammarVocabulary

EOS = 256
# Structure is likelier than content, so that a walk visits many places and still ends.
WEIGHTS = np.full(EOS + 1, 0.02)
WEIGHTS[33:127] = 1
WEIGHTS[list(b'",{[')] = 25, 25, 4, 4
WEIGHTS[list(b"]}")], WEIGHTS[EOS] = 8, 8
HURRIED = WEIGHTS.copy()
HURRIED[list(b'"]}@')], HURRIED[list(b",{[")] = (300, 3000, 3000, 30), 0.5


@functools.cache
def _compiler():
    tokens = [bytes([byte]) for byte in range(EOS)] + [b"<eos>"]
    return Compiler(GrammarVocabulary(tokens, [], [EOS], lambda text: list(text.encode())))


def compiled(schema, lenient=False):
    """Compiles a schema as it is."""
    lark = Lark({})
    return _compiler().compile(
        lark.document(lark.json(schema, lenient=lenient)), None, "schema", lambda: None
    )


def enforced(schema):
    """Compiles a schema as a request's response_format is compiled."""
    return compiled(prepared(read_schema(schema, "schema"), "schema"))


def allows(matcher, value):
    """Returns whether the grammar allows a value, or JSON text that is given as bytes."""
    text = value if isinstance(value, bytes) else json.dumps(value, ensure_ascii=False).encode()
    return matcher.deep_copy().validate_tokens([*text, EOS]) == len(text) + 1


def walk(matcher, rng, max_bytes=4000):
    """Returns a random text of the grammar, or None if it grows too long."""
    matcher, text = matcher.deep_copy(), bytearray()
    while len(text) < max_bytes:
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: EOS + 1] > 0
        if matcher.is_error():
            raise RuntimeError(matcher.get_error())
        sums = np.cumsum(allowed * (WEIGHTS if len(text) < max_bytes // 8 else HURRIED))
        token = int(np.searchsorted(sums, rng.random() * sums[-1], "right"))
        if token == EOS:
            return text.decode()
        matcher.consume_token(token)
        text.append(token)
    return None


def violation(schema, text):
    """Returns how a text breaks a schema, by the schema's own draft and with formats checked."""
    validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    # An empty registry keeps the validator from fetching a reference.
    checking = validator(schema, format_checker=validator.FORMAT_CHECKER, registry=Registry())
    return next(checking.iter_errors(json.loads(text)), None)
