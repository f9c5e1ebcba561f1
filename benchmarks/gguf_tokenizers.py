"""Checks our GGUF tokenizers against the vocabularies and expected ids in llama.cpp's source.

python benchmarks/gguf_tokenizers.py LLAMA_CPP_SOURCE
"""

import sys
from pathlib import Path

from firstword.checkpoint.gguf.header import read_header
from firstword.checkpoint.gguf.tokenizer import read_vocabulary
from firstword.errors import ModelError
from firstword.text.tokenizer import Tokenizer

SEPARATOR = "\n__ggml_vocab_test__\n"


def check(inputs: Path) -> bool:
    path = inputs.with_suffix("")
    try:
        vocabulary = read_vocabulary(read_header(path).metadata, path.name)
    except ModelError as error:
        print(f"refused: {error}")
        return True
    tokenizer = Tokenizer(vocabulary.backend, vocabulary.named)
    texts = inputs.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = inputs.with_suffix(".out").read_text().splitlines()
    wrong = [
        text
        for text, line in zip(texts, lines, strict=True)
        if tokenizer.encode(text, add_special_tokens=False) != list(map(int, line.split()))
    ]
    print(f"{path.name}: {len(texts) - len(wrong)} of {len(texts)} equal", *map(ascii, wrong))
    return not wrong


if __name__ == "__main__":
    results = [check(inputs) for inputs in sorted(Path(sys.argv[1]).glob("models/*.gguf.inp"))]
    sys.exit(not results or not all(results))
