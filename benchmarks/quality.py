"""KL divergence from the full model, on Python's documentation and standard library."""

import argparse
import inspect
import re
import tempfile
from contextlib import nullcontext
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

from firstword.checkpoint.gguf.header import read_header
from firstword.config import EngineOptions
from firstword.insight.quality import compare, cut_windows
from firstword.service.model import OpenModel, open_model
from firstword.worker import building
from harness import Setting, hub_id, output_of, print_header, print_row, read_arguments

HALF_TOKENS, WINDOW = 4096, 512


def foreign_text(model: OpenModel) -> str:
    """4,096 tokens of prose, as many of code, and a few more so that no window falls short."""
    tokenizer = model.prompts.tokenizer
    prose = topics["execmodel"] + topics["objects"] + topics["types"]
    code = inspect.getsource(argparse)
    parts = tokenizer.encode(prose)[:HALF_TOKENS], tokenizer.encode(code)[: HALF_TOKENS + 32]
    return "".join(map(tokenizer.decode, parts))


def peer_divergences(setting: Setting, size: str, text: str, kinds: list[str]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").write_text(text)
        flags = (
            "-f",
            f"{folder}/text",
            "-c",
            WINDOW,
            "--no-escape",
            "--kl-divergence-base",
            f"{folder}/base",
        )
        output_of(setting.peer("llama-perplexity", setting.gguf(size, "bf16"), *flags))
        commands = (
            setting.peer("llama-perplexity", setting.gguf(size, k), *flags, "--kl-divergence")
            for k in kinds
        )
        return [float(re.findall(r"Mean +KLD: +([\d.]+)", output_of(c))[0]) for c in commands]


def weights(setting: Setting, size: str) -> None:
    full = open_model(hub_id(size), EngineOptions(weights="full"))
    ours = open_model(hub_id(size), EngineOptions(weights="q4"))
    text, kinds = foreign_text(full), ["Q4_0", "Q4_K_M"]
    windows = cut_windows(full, text, WINDOW)[: 2 * HALF_TOKENS // WINDOW]
    # llama-perplexity scores the second half of each window, so we do too.
    own = compare(ours, full, windows, skip=WINDOW // 2).kl_divergence, ours.setup.weight_bytes
    sizes = (sum(t.nbytes for t in read_header(Path(setting.gguf(size, k))).tensors) for k in kinds)
    peers = list(zip(peer_divergences(setting, size, text, kinds), sizes, strict=True))
    cells = (f"{divergence:.3f} in {nbytes / 1e6:.0f} MB" for divergence, nbytes in (own, *peers))
    print_row(size, *cells, f"**{own[0] / peers[0][0]:.2f}**", f"{own[1] / peers[0][1]:.3f}")


def kv_formats() -> None:
    full = open_model(hub_id("135M"), EngineOptions(weights="full"))
    text = foreign_text(full)
    print_header("135M, `--kv-cache`", "Tokens held, f16 = 1", "Windows of 512", "Windows of 4,096")
    for name in ("q8", "q8/turbo4", "turbo4", "turbo3", "turbo4 without calibration"):
        options = EngineOptions(weights="full", kv_cache=name.split()[0])
        with (
            mock.patch.object(building, "needs_statistics", lambda _: False)
            if " " in name
            else nullcontext()
        ):
            model = open_model(hub_id("135M"), options)
        held = full.setup.kv_bytes_per_token / model.setup.kv_bytes_per_token
        cuts = (cut_windows(full, text, size)[: 2 * HALF_TOKENS // size] for size in (WINDOW, 4096))
        print_row(
            name, f"{held:.2f}", *(f"{compare(model, full, c).kl_divergence:.4f}" for c in cuts)
        )


def main() -> None:
    setting = read_arguments(__doc__)
    print_header(
        "Model", "`q4`", "llama.cpp Q4_0", "llama.cpp Q4_K_M", "KL over Q4_0's", "Bytes over Q4_0's"
    )
    for size in filter(setting.wants, ("135M", "360M", "1.7B")):
        weights(setting, size)
    if setting.wants("KV"):
        kv_formats()


if __name__ == "__main__":
    main()
