"""A tiny model that says what a test wants, as far as the grammar lets it."""

import contextlib
import json
from collections import defaultdict
from unittest import mock

import numpy as np
import tokenizers

from firstword.sampling.sampler import Sampler
from support.checkpoints import save_tiny
from support.draws import NO_EDITS

MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", "[TOOL_CALLS]"]
MARKERS += ["[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]", "<|tool_call>", "<tool_call|>", '<|"|>']
MARKERS += ["<|channel>", "<channel|>"]
# These are spelled out, and not taken from the dialects, so that a misspelling there shows.
MORE_MARKERS = """<arg_key> </arg_key> <arg_value> </arg_value> <|tool_call|> <TOOLCALL> </TOOLCALL>
<|tool_call_start|> <|tool_call_end|> <function_calls> </function_calls> <|tool_call_begin|>
<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_argument_begin|> <|start|>
<|channel|> <|constrain|> <|message|> <|end|> <|return|> <|call|>""".split()  # noqa: SIM905
DEEPSEEK = {
    words: "<\uff5ctool\u2581" + words.replace(" ", "\u2581") + "\uff5c>"
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
}
ALL_MARKERS = [*MARKERS, *MORE_MARKERS, *DEEPSEEK.values()]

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
    """Saves a tiny model. With `control` each marker is one control token, else plain text."""
    save_tiny("llama", folder, vocab_size=320, max_position_embeddings=16384)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if control:
        tokenizer.add_special_tokens(MARKERS)
    saved = json.loads(tokenizer.to_str())
    saved["pre_tokenizer"]["prepend_scheme"] = "never"
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    return folder


def save_byte_actor(folder, markers=(), control=True):
    """Saves a tiny model with a byte-level tokenizer, and a token for each of these markers."""
    save_tiny("llama", folder, vocab_size=320, max_position_embeddings=16384)
    pieces = ["<unk>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[:3])
    (tokenizer.add_special_tokens if control else tokenizer.add_tokens)(list(markers))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@contextlib.contextmanager
def saying(tokenizer, text):
    """Every answer leans to this text, and then to EOS."""
    script, edits = tokenizer.encode(text, add_special_tokens=False), Sampler._edits

    def leaning(self):
        said = self._position - (self._may_end_at - self._params.min_tokens)
        usual, wanted = edits(self) or NO_EDITS, script[said] if said < len(script) else 2
        bias = defaultdict(float, zip(usual.bias_ids.tolist(), usual.biases.tolist(), strict=True))
        bias[wanted] += 1000
        return usual._replace(bias_ids=np.int32(list(bias)), biases=np.float32(list(bias.values())))

    with mock.patch.object(Sampler, "_edits", leaning):
        yield script
