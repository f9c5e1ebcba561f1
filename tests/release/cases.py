"""The computations whose results data/logits.json and data/sampling.json record."""

import hashlib
import json

import numpy as np

from firstword import SamplingParams
from release.models import (
    CHECKPOINTS,
    GGUF_SCALES,
    SMOL,
    hashed_tokens,
    save_checkpoint,
    save_gguf,
)
from support.logits import our_logits

VOCAB_SIZES = {"tiny": 301, "smol": 49152}

# Each pair is a weight format and a KV format.
_FORMATS = [
    ("full", "f16"),
    ("q8", "f16"),
    ("q4", "f16"),
    ("q8", "q8"),
    ("q4", "turbo4"),
    ("full", "turbo3"),
    ("q8", "q8/turbo4"),
]
_SMOL_FORMATS = [
    ("full", "f16"),
    ("q8", "f16"),
    ("q4", "f16"),
    ("q8", "q8"),
    ("q4", "turbo4"),
    ("q4", "turbo3"),
    ("q8", "q8/turbo4"),
]
_FAMILIES = [name for name in CHECKPOINTS if name != "llama wide"]

# A case's name is "model, weight format, KV format".
TINY_LOGITS = [
    *(f"{family}, {weights}, {kv}" for family in _FAMILIES for weights, kv in _FORMATS),
    *(f"F16, {weights}, f16" for weights in ("full", "q8")),
    *(f"{kind}, {weights}, f16" for kind in GGUF_SCALES for weights in ("auto", "q4")),
    "Q4_K, auto, turbo4",
]
SMOL_LOGITS = [f"smol, {weights}, {kv}" for weights, kv in _SMOL_FORMATS]


def save_model(name, folder):
    """Returns the model that a case names, written under the folder unless it is a real one."""
    if name == "smol":
        return SMOL
    if name in GGUF_SCALES:
        return save_gguf(name, folder / name)
    if name == "F16":
        return save_checkpoint("llama", folder / name, stored_as="F16")
    return save_checkpoint(name, folder / name)


def logits_digest(case, model_named):
    """Returns the SHA-256 of the float32 logits at every position of a fixed sequence."""
    name, weights, kv_cache = case.split(", ")
    if name == "smol":
        tokens = hashed_tokens("logits", 80, VOCAB_SIZES["smol"])
    else:  # past every sliding window, and past attention's first span of 256 positions
        tokens = hashed_tokens("logits", 300, VOCAB_SIZES["tiny"])
    # Chunks of several sizes reach both the prefill and the decode kernels.
    logits = our_logits(
        model_named(name), tokens, (37, 1, 1, 64, 5), weights=weights, kv_cache=kv_cache
    )
    assert logits.dtype == np.float32 and len(logits) == len(tokens)
    assert np.isfinite(logits).all()
    return hashlib.sha256(logits.astype("<f4").tobytes()).hexdigest()


_SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"type": "integer"}},
    "required": ["ok", "size"],
    "additionalProperties": False,
}
_EOS = 2  # in both vocabularies
_FILTERS = {"temperature": 1.3, "top_k": 40, "top_p": 0.9, "min_p": 0.02}
_PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": 0.4}
# These tokens are so likely that they repeat, which gives penalties and prompt lookup work to do.
_FAVOURITES = {"logit_bias": {270: 14, 271: 13.5, 272: 13.25}}
SETTINGS = {
    "defaults": {},
    "greedy": {"temperature": 0},
    "cold": {"temperature": 0.3},
    "hot": {"temperature": 2.5},
    "nearly frozen": {"temperature": 1e-35},
    "negative seed": {"seed": -5},
    "largest seed": {"seed": 2**64 - 1},
    "top_k 1": {"top_k": 1},
    "top_k 5": {"top_k": 5, "temperature": 2},
    "top_k 200": {"top_k": 200, "temperature": 2},
    "top_k beyond the vocabulary": {"top_k": 2**40},
    "top_p 0": {"top_p": 0},
    "top_p 0.3": {"top_p": 0.3, "temperature": 1.5},
    "top_p 0.95": {"top_p": 0.95, "temperature": 1.5},
    "min_p": {"min_p": 0.2, "temperature": 1.5},
    "min_p 1": {"min_p": 1},
    "all filters": _FILTERS,
    "bias": {"logit_bias": {270: 5.5, 280: 9.1, 28: -100, 100: -0.3}},
    "favourites": _FAVOURITES,
    "repetition": _FAVOURITES | {"repetition_penalty": 1.7},
    "repetition below 1": {"repetition_penalty": 0.6},
    "frequency": _FAVOURITES | {"frequency_penalty": 1.9},
    "presence": _FAVOURITES | {"presence_penalty": 1.9},
    "negative penalties": {"frequency_penalty": -1.1, "presence_penalty": -1.7},
    "greedy with penalties": _FAVOURITES | _PENALTIES | {"temperature": 0},
    "eos": {"logit_bias": {_EOS: 100}},
    "min_tokens": {"logit_bias": {_EOS: 100}, "min_tokens": 5},
    "ignore_eos": {"logit_bias": {_EOS: 100}, "ignore_eos": True},
    "stop": {"stop": ["e", "t"], "min_tokens": 3},
    "n": {"n": 3},
    "no logprobs": {"logprobs": None},
    "logprobs 0": {"logprobs": 0},
    "logprobs 20": {"logprobs": 20},
    "prompt_logprobs": {"prompt_logprobs": 4},
    "max_tokens 0": {"max_tokens": 0, "prompt_logprobs": 0},
    "regex": {"regex": "[a-f]{3,6}-[0-9]{2,4}"},
    "regex shorter than min_tokens": {"regex": "[a-f]{2}", "min_tokens": 8},
    "schema": {"schema": _SCHEMA, "max_tokens": 32},
    "choice": {"choice": ["north", "south", "neither of them"], "n": 3},
    "grammar": {"grammar": 'start: /[a-z]{1,4}/ "=" /[0-9]{1,3}/'},
    "everything": _FILTERS
    | _PENALTIES
    | _FAVOURITES
    | {"n": 2, "min_tokens": 4, "prompt_logprobs": 2, "regex": "[a-z ]{6,40}"},
}


def prompt_for(size):
    """The prompt repeats, so that prompt lookup has something to draft."""
    return hashed_tokens("prompt", 6, VOCAB_SIZES[size]) * 3


def settings_for(size, name):
    """Returns every SamplingParams field that the case of this name sets."""
    seed = hashed_tokens(name, 1, 2**31)[0]
    shared = {"max_tokens": 24 if size == "tiny" else 12, "logprobs": 2, "seed": seed}
    return shared | SETTINGS[name]


def sampled(llm, size, names=tuple(SETTINGS)):
    """Answers one request for each of these settings in one batch, and returns their records."""
    params = [SamplingParams(**settings_for(size, name)) for name in names]
    results = iter(llm.generate([prompt_for(size)] * len(params), params))
    return {
        name: [_record(next(results)) for _ in range(each.n)]
        for name, each in zip(names, params, strict=True)
    }


def _record(result):
    return {
        "token_ids": result.token_ids,
        "text": result.text,
        "finish_reason": result.finish_reason,
        "logprobs": _logprobs_digest(result.logprobs),
        "prompt_logprobs": _logprobs_digest(result.prompt_logprobs),
    }


def _logprobs_digest(entries):
    if entries is None:
        return None
    exact = [
        entry and [(token, x.hex()) for token, x in [(entry.token_id, entry.logprob), *entry.top]]
        for entry in entries
    ]
    return hashlib.sha256(json.dumps(exact).encode()).hexdigest()[:16]
