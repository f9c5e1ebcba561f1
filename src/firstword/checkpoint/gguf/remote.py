"""Downloads just enough of a GGUF file to read its config: the header and the RoPE factors."""

from pathlib import Path
from typing import BinaryIO

from firstword.checkpoint.gguf.header import UnfinishedHeaderError, read_header
from firstword.checkpoint.gguf.settings import ROPE_TENSORS

# A header does not record its length, so it is fetched in growing pieces until it can be parsed.
# The later parts of a split file need only the first piece, and the largest vocabularies 16 MiB.
_FIRST_BYTES, _GROWTH, _MOST_BYTES = 256 << 10, 4, 256 << 20


def fetch_header(url: str, path: Path) -> Path:
    """Writes a sparse file of the full size to `path`, in which the weights are a hole."""
    with path.open("wb") as file:
        size = _copy(url, file, 0, _FIRST_BYTES)
        while True:
            fetched = file.tell()
            try:
                header = read_header(path, whole_size=size)
                break
            except UnfinishedHeaderError:
                if fetched >= min(size, _MOST_BYTES):
                    raise
                _copy(url, file, fetched, fetched * (_GROWTH - 1))
                if file.tell() <= fetched:
                    raise
        for tensor in header.tensors:
            if tensor.name in ROPE_TENSORS and tensor.offset + tensor.nbytes > fetched:
                _copy(url, file, tensor.offset, min(tensor.nbytes, 1 << 16))
        file.truncate(size)
    return path


def _copy(url: str, file: BinaryIO, start: int, size: int) -> int:
    """Copies a byte range of `url` to the same place in `file`. Returns the remote file's size."""
    from huggingface_hub import constants, get_session, get_token, hf_raise_for_status

    headers = {"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"}
    if not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN and (token := get_token()):
        headers["Authorization"] = f"Bearer {token}"
    timeout_s = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream("GET", url, headers=headers, timeout=timeout_s) as response:
        hf_raise_for_status(response)
        # A server that ignores Range sends the whole file, without this header.
        span = response.headers.get("Content-Range")
        file.seek(start if span else 0)
        for data in response.iter_bytes():
            file.write(data)
            if file.tell() >= start + size:
                break
        file.flush()
        return int(span.rpartition("/")[2] if span else response.headers["Content-Length"])
