"""Embeds the texts of a file into another, holding only a few hundred of them at a time."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from firstword.arrays import Floats
from firstword.batch.texts import Text
from firstword.errors import RequestError
from firstword.service.base import Encoding
from firstword.service.encoder import EncoderService
from firstword.text.passages import TextTooLongError

_GROUP_TEXTS, _GROUP_CHARS = 128, 1 << 20


@dataclass(frozen=True, kw_only=True)
class Embedder:
    service: EncoderService
    prompt_name: str | None
    dimensions: int | None
    truncate: bool

    def start(self, texts: list[str]) -> Encoding:
        return self.service.embed(
            texts, prompt_name=self.prompt_name, dimensions=self.dimensions, truncate=self.truncate
        )

    def check(self, texts: Iterable[Text], name: str, advance: Callable[[], None]) -> None:
        """Tokenizes all the texts, so that a bad one is found before hours are spent."""
        for each in texts:
            try:
                self.service.passages(
                    [each.text], prompt_name=self.prompt_name, truncate=self.truncate
                )
            except TextTooLongError as error:
                raise RequestError(
                    f"Line {each.line} of {name} {error.sizes}. Split it, or give --truncate."
                ) from None
            except RequestError as error:
                problem = str(error).replace(" at index 0", "")
                raise RequestError(f"Line {each.line} of {name}: {problem}") from None
            advance()

    def vectors(self, texts: Iterable[Text]) -> Iterator[tuple[Text, Floats]]:
        """Yields each text with its vector. The next group is queued first, so no engine idles."""
        started: deque[tuple[list[Text], Encoding]] = deque()
        for group in _groups(texts):
            started.append((group, self.start([each.text for each in group])))
            if len(started) > 1:
                yield from _finished(*started.popleft())
        for rest in started:
            yield from _finished(*rest)

    def write_jsonl(self, file: BinaryIO, vectors: Iterable[tuple[Text, Floats]]) -> None:
        names = {"model": self.service.name, "fingerprint": str(self.service.setup.fingerprint)}
        for text, vector in vectors:
            place = {"line": text.line} if text.id is None else {"line": text.line, "id": text.id}
            file.write(
                json.dumps({**place, **names, "embedding": vector.tolist()}).encode() + b"\n"
            )

    def write_npy(self, file: BinaryIO, vectors: Iterable[tuple[Text, Floats]], count: int) -> None:
        shape = count, self.dimensions or self.service.dimensions
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for _, vector in vectors:
            file.write(vector.astype("<f4").tobytes())


def _finished(group: list[Text], encoding: Encoding) -> Iterator[tuple[Text, Floats]]:
    return zip(group, encoding.result(), strict=True)


def _groups(texts: Iterable[Text]) -> Iterator[list[Text]]:
    group: list[Text] = []
    chars = 0
    for text in texts:
        group.append(text)
        chars += len(text.text)
        if len(group) == _GROUP_TEXTS or chars > _GROUP_CHARS:
            yield group
            group, chars = [], 0
    if group:
        yield group
