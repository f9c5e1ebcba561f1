"""Checks our GGUF tokenizers against the vocabularies and expected ids in llama.cpp's source.

python benchmarks/gguf_tokenizers.py LLAMA_CPP_SOURCE [GGUF TOKENIZER_JSON]...

Each GGUF file that is given is also compared with its original tokenizer, on the same texts.
llama.cpp's converter makes such a file quickly with --vocab-only.
"""

import sys
from pathlib import Path

import tokenizers

from firstword.checkpoint.gguf.header import read_header
from firstword.checkpoint.gguf.tokenizer import read_vocabulary
from firstword.errors import ModelError
from firstword.text.tokenizer import Tokenizer

SEPARATOR = "\n__ggml_vocab_test__\n"


def read_texts(inputs: Path) -> list[str]:
    return inputs.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)


def report(path: Path, texts: list[str], wrong: list[str]) -> bool:
    print(f"{path.name}: {len(texts) - len(wrong)} of {len(texts)} equal", *map(ascii, wrong))
    return not wrong


def compare(path: Path, original: str, texts: list[str]) -> bool:
    ours = read_vocabulary(read_header(path).metadata, path.name).backend
    theirs = tokenizers.Tokenizer.from_file(original)
    return report(path, texts, [t for t in texts if ours.encode(t).ids != theirs.encode(t).ids])


def check(inputs: Path) -> bool:
    path = inputs.with_suffix("")
    try:
        vocabulary = read_vocabulary(read_header(path).metadata, path.name)
    except ModelError as error:
        print(f"refused: {error}")
        return True
    tokenizer = Tokenizer(vocabulary.backend, vocabulary.named)
    texts = read_texts(inputs)
    lines = inputs.with_suffix(".out").read_text().splitlines()
    wrong = [
        text
        for text, line in zip(texts, lines, strict=True)
        if tokenizer.encode(text, add_special_tokens=False) != list(map(int, line.split()))
    ]
    return report(path, texts, wrong)


if __name__ == "__main__":
    models = Path(sys.argv[1], "models")
    results = [check(inputs) for inputs in sorted(models.glob("*.gguf.inp"))]
    texts = read_texts(models / "ggml-vocab-llama-bpe.gguf.inp")
    for path, original in zip(sys.argv[2::2], sys.argv[3::2], strict=True):
        results.append(compare(Path(path), original, texts))
    sys.exit(not results or not all(results))
