"""A tiny model that says what a test wants, as far as the grammar lets it."""

import contextlib
import json
from unittest import mock

import tokenizers

from firstword.sampling.sampler import Sampler
from support.checkpoints import save_tiny

MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", "[TOOL_CALLS]"]
MARKERS += ["[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]", "<|tool_call>", "<tool_call|>", '<|"|>']
MARKERS += ["<|channel>", "<channel|>"]

TRIP = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1},
        "note": {"type": ["string", "null"]},
        "pets": {"type": "boolean"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
        "unit": {"enum": ["°C", "7"]},
    },
    "required": ["city", "days"],
    "$defs": {
        "stop": {
            "type": "object",
            "properties": {"km": {"type": "number"}, "name": {"type": "string"}},
        }
    },
}
TOOLS = [
    {"type": "function", "function": {"name": "trip", "description": "Plans.", "parameters": TRIP}},
    {"type": "function", "function": {"name": "now"}},
]
ARGUMENTS = {
    "city": 'Tromsø "N"\n{a}\\',
    "days": 3,
    "note": "12",
    "pets": True,
    "stops": [{"km": 1.5, "name": "a,b]"}, {}],
    "unit": "7",
}


def save_actor(folder, control):
    """Markers are control tokens, or else take several tokens as any text does."""
    save_tiny("llama", folder, vocab_size=320, max_position_embeddings=16384)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if control:
        tokenizer.add_special_tokens(MARKERS)
    saved = json.loads(tokenizer.to_str())
    saved["pre_tokenizer"]["prepend_scheme"] = "never"
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    return folder


@contextlib.contextmanager
def saying(tokenizer, text):
    """Every answer leans to this text, and then to EOS."""
    script, choose = tokenizer.encode(text, add_special_tokens=False), Sampler.choose

    def leaning(self, logits):
        said = self._position - (self._may_end_at - self._params.min_tokens)
        logits = logits.copy()
        logits[script[said] if said < len(script) else 2] += 1000
        return choose(self, logits)

    with mock.patch.object(Sampler, "choose", leaning):
        yield script
