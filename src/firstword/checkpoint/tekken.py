"""Builds a tokenizer from tekken.json, which some of Mistral's models have as their only one."""

from base64 import b64decode
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from firstword.checkpoint import bpe
from firstword.errors import ModelError
from firstword.files import read_model_json

TEKKEN_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_MOST_CONTROL = 1 << 16  # Published files have 1,000.
# Early files do not list their control tokens, which are then these.
_EARLY_CONTROL = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)


def read_tekken(path: Path) -> Tokenizer:
    """Builds the tokenizer. Control tokens take the first ids, and the ranked tokens the rest."""
    saved = read_model_json(path)
    letters = {byte: letter for letter, byte in bpe.BYTE_OF.items()}
    try:
        config = saved["config"]
        listed = {entry["rank"]: entry["token_str"] for entry in saved.get("special_tokens") or ()}
        listed = listed or dict(enumerate(_EARLY_CONTROL.split()))
        count = config["default_num_special_tokens"]
        if not 0 < count <= min(config["default_vocab_size"], _MOST_CONTROL):
            raise ValueError(f"it has {count} control tokens")
        control = [listed.get(index, f"<SPECIAL_{index}>") for index in range(count)]
        ranked = [
            b64decode(entry["token_bytes"]).decode("latin-1").translate(letters)
            for entry in saved["vocab"][: config["default_vocab_size"] - count]
        ]
        merges = bpe.merges_by_rank(ranked, set(ranked))
        backend = bpe.byte_level(
            control + ranked, merges, patterns=[config["pattern"]], whole_words=True
        )
        backend.add_tokens([AddedToken(token, special=True, normalized=False) for token in control])
        bpe.start_with_bos(backend, TEKKEN_ROLES["bos_token"])
    except Exception as cause:  # the library raises nothing more specific
        raise ModelError(f"{path} is damaged ({cause!r:.200}). Download it again.") from None
    return backend
