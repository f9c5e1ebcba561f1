"""`firstword embed`: vectors for a few texts, or for all those of a file."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

from firstword.cli.attachments import read_piped
from firstword.cli.options import AsJson, Model, with_engine_options
from firstword.cli.terminal import notice
from firstword.errors import FirstwordError, RequestError
from firstword.files import replacing
from firstword.progress import progress

if TYPE_CHECKING:
    from firstword.arrays import Floats
    from firstword.batch.texts import Text
    from firstword.batch.vectors import Embedder
    from firstword.service.encoder import EncoderService


@with_engine_options
def embed(
    model: Model,
    texts: Annotated[
        list[str] | None, typer.Argument(metavar="[TEXT]...", help="Default: the piped input.")
    ] = None,
    input: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A text on each line, .jsonl, .csv or .tsv; - is stdin."),
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help=".jsonl or .npy.")] = None,
    field: Annotated[
        str | None, typer.Option(metavar="NAME", help="The key or column to embed. Default: text.")
    ] = None,
    prompt_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="One of the model's prompts, such as query.")
    ] = None,
    dimensions: Annotated[
        int | None, typer.Option(min=1, help="Keep only the first numbers of each vector.")
    ] = None,
    truncate: Annotated[
        bool,
        typer.Option("--truncate", help="Cut a text that is too long, instead of refusing it."),
    ] = False,
    as_json: AsJson = False,
    **options: object,
) -> None:
    """Turn texts into vectors with an embedding model."""
    from firstword.batch.vectors import Embedder

    with ExitStack() as stack:

        def open_embedder() -> Embedder:
            service = _open(model, options)
            stack.callback(service.close)
            embedder = Embedder(
                service=service, prompt_name=prompt_name, dimensions=dimensions, truncate=truncate
            )
            embedder.start([])  # this checks the settings, and that the model embeds
            return embedder

        if not (input or output):
            texts = texts or [_piped_text()]
            return _print_vectors(open_embedder(), texts, as_json)
        if not (input and output) or texts:
            raise RequestError("--input and --output go together, and without a TEXT.")
        _check_output(input, output)
        _embed_file(open_embedder, _open_input(input, stack), str(input), field, output)


def _open(model: str, given_options: Mapping[str, object]) -> "EncoderService":
    from firstword.checkpoint.locate import locate
    from firstword.config import EngineOptions
    from firstword.service.encoder import EncoderService

    options = EngineOptions.resolve(given_options)
    checkpoint = locate(model, options)
    pipeline = checkpoint.pipeline()
    if not pipeline or (pipeline.generates and pipeline.task != "embed"):
        raise RequestError(
            f"{model} is a language model. It makes no embeddings: that needs an embedding model, "
            "such as sentence-transformers/all-MiniLM-L6-v2."
        )
    return EncoderService(model, options, checkpoint)


def _piped_text() -> str:
    if sys.stdin.isatty():
        raise RequestError("Give a TEXT, pipe one in, or give --input and --output.")
    return read_piped("The piped text").removesuffix("\n")


def _print_vectors(embedder: "Embedder", texts: list[str], as_json: bool) -> None:
    from firstword.text.passages import TextTooLongError

    try:
        encoding, service = embedder.start(texts), embedder.service
    except TextTooLongError as error:
        problem = f"The text at index {error.index} {error.sizes}. Split it, or give --truncate."
        raise RequestError(problem) from None
    if as_json:
        names = {"model": service.name, "fingerprint": str(service.setup.fingerprint)}
        vectors = encoding.result().tolist()
        return print(json.dumps({**names, "tokens": encoding.tokens, "embeddings": vectors}))
    for vector in encoding.result():
        print(*vector)


def _check_output(source: Path, output: Path) -> None:
    if output.suffix.lower() not in (".jsonl", ".npy"):
        raise RequestError("--output must end in .jsonl or .npy.")
    if os.path.exists(output) and not os.path.isfile(output):
        raise RequestError(f"--output must be a regular file, which {output} is not.")
    if os.path.exists(output) and os.path.exists(source) and output.samefile(source):
        raise RequestError("--output would replace --input. Give another name.")


def _open_input(path: Path, stack: ExitStack) -> BinaryIO:
    """Opens the input. It is read more than once, so a pipe is first copied to a file."""
    try:
        file = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
        if file.seekable():
            return file
        copy = stack.enter_context(TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(file, copy)
    except OSError as cause:
        raise FirstwordError(f"Cannot read {path}: {cause.strerror}.") from None
    return copy


def _embed_file(
    open_embedder: Callable[[], "Embedder"],
    source: BinaryIO,
    name: str,
    field: str | None,
    output: Path,
) -> None:
    from firstword.batch.texts import read_texts

    if not (count := sum(1 for _ in read_texts(source, name, field))):
        raise RequestError(f"{name} holds no texts.")
    embedder = open_embedder()

    def vectors(advance: Callable[[], None]) -> Iterator[tuple["Text", "Floats"]]:
        done = 0
        for pair in embedder.vectors(read_texts(source, name, field)):
            yield pair
            done += 1
            advance()
        if done != count:
            raise FirstwordError(f"{name} changed while it was read. Run the command again.")

    try:
        with replacing(output) as file:
            with progress("Checking", count) as advance:
                embedder.check(read_texts(source, name, field), name, advance)
            with progress("Embedding", count) as advance:
                if output.suffix.lower() == ".npy":
                    embedder.write_npy(file, vectors(advance), count)
                else:
                    embedder.write_jsonl(file, vectors(advance))
    except OSError as cause:
        raise FirstwordError(f"Cannot write {output}: {cause.strerror}.") from None
    service = embedder.service
    notice(f"{output}: {count} vectors from {service.name}, {service.setup.fingerprint}.")
