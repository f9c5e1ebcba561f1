"""Downloads just enough of a GGUF file to read its config: the header and the RoPE factors."""

from pathlib import Path
from typing import BinaryIO

from firstword.checkpoint.gguf.settings import ROPE_TENSORS
from firstword.checkpoint.gguf.header import read_header

_HEADER_BYTES = 32 << 20  # The largest vocabularies need about half of this.


def fetch_header(url: str, path: Path) -> Path:
    """Writes a sparse file of the full size to `path`, in which the weights are a hole."""
    with path.open("wb") as file:
        file.truncate(_copy(url, file, 0, _HEADER_BYTES))
        for tensor in read_header(path).tensors:
            if tensor.name in ROPE_TENSORS and tensor.offset + tensor.nbytes > _HEADER_BYTES:
                _copy(url, file, tensor.offset, min(tensor.nbytes, 1 << 16))
    return path


def _copy(url: str, file: BinaryIO, start: int, size: int) -> int:
    """Copies a byte range of `url` to the same place in `file`. Returns the remote file's size."""
    from huggingface_hub import get_session, get_token

    headers = {"Range": f"bytes={start}-{start + size - 1}"}
    if token := get_token():
        headers["Authorization"] = f"Bearer {token}"
    with get_session().stream("GET", url, headers=headers, timeout=30) as response:
        response.raise_for_status()
        # A server that ignores Range sends the whole file, without this header.
        span = response.headers.get("Content-Range")
        file.seek(start if span else 0)
        for data in response.iter_bytes():
            file.write(data)
            if file.tell() >= start + size:
                break
        file.flush()
        return int(span.rpartition("/")[2] if span else response.headers["Content-Length"])
