"""Embedding and reranking beside sentence-transformers, ONNX Runtime and llama.cpp's server.

Each peer first tries several batch sizes, and then races at its best. It needs onnxruntime. The
first run makes GGUF files, for which LLAMA_CPP_SOURCE must name llama.cpp's source folder.
"""

import json
import os
import random
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import Tokenizer

import firstword.worker
from firstword import LLM
from harness import (
    FIRSTWORD,
    THREADS,
    Setting,
    output_of,
    print_header,
    print_row,
    read_arguments,
    server,
)

MINI, BASE = "sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"
RERANKER, ONNX = "cross-encoder/ms-marco-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
QUERY = "How does a river shape the valley that it flows through?"
BATCH_SIZES = 1, 2, 4, 8, 16, 32
Run = Callable[[Sequence[str]], np.ndarray]


def tokenizer_of(model: str) -> Tokenizer:
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def make_texts(model: str, count: int, longest: int = 250) -> list[str]:
    """Cuts texts from the calibration prose, with lengths spread evenly from 10 tokens on."""
    prose = Path(firstword.worker.__file__).with_name("calibration.txt").read_text()
    spans = tokenizer_of(model).encode(prose, add_special_tokens=False).offsets
    rng, texts = random.Random(0), []
    for _ in range(count):
        length = rng.randint(10, longest) - 2
        first = rng.randrange(len(spans) - length)
        texts.append(prose[spans[first][0] : spans[first + length - 1][1]])
    return texts


def seconds(run: Run, texts: Sequence[str]) -> float:
    time.sleep(0.3)  # the threads of the engine that ran last may still be spinning
    began = time.perf_counter()
    run(texts)
    return time.perf_counter() - began


def at_best_batch(run: Callable[..., np.ndarray], texts: Sequence[str]) -> tuple[Run, int]:
    run(texts[:4], batch=4)
    best = min(BATCH_SIZES, key=lambda size: seconds(partial(run, batch=size), texts[:64]))
    return partial(run, batch=best), best


def onnx_runner(filename: str) -> Callable[..., np.ndarray]:
    """As sentence-transformers does, it sorts the texts by length so that little is padding."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX, f"onnx/{filename}"), options)
    tokenizer = tokenizer_of(MINI)

    def run(texts: Sequence[str], batch: int = 1) -> np.ndarray:
        ids = [tokenizer.encode(text).ids for text in texts]
        order = sorted(range(len(ids)), key=lambda index: len(ids[index]))
        vectors = np.empty((len(ids), 384), np.float32)
        for first in range(0, len(ids), batch):
            chosen = order[first : first + batch]
            width = len(ids[chosen[-1]])
            tokens = np.array([ids[index] + [0] * (width - len(ids[index])) for index in chosen])
            mask = (tokens != 0).astype(np.int64)
            feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}
            sums = (session.run(None, feed)[0] * mask[..., None].astype(np.float32)).sum(axis=1)
            vectors[chosen] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return vectors

    return run


def llama_runner(setting: Setting, stack: ExitStack, model: str) -> Callable[..., np.ndarray]:
    """The batch size is the number of texts in a request, which its slots take side by side."""
    path, is_reranker = setting.gguf(Path(model).name, "Q8_0"), model == RERANKER
    if not Path(path).exists():
        for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
            folder = Path(hf_hub_download(model, name)).parent
        converter = Path(os.environ["LLAMA_CPP_SOURCE"], "convert_hf_to_gguf.py")
        output_of([sys.executable, converter, folder, "--outtype", "q8_0", "--outfile", path])
    flags = "--reranking" if is_reranker else "--embeddings", "-np", 4, "-c", 2048, "-ub", 512
    url = stack.enter_context(server(setting.peer("llama-server", path, *flags, "--cache-ram", 0)))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(texts: Sequence[str]) -> list[object]:
        route = "rerank" if is_reranker else "embeddings"
        body = {"query": QUERY, "documents": texts} if is_reranker else {"input": texts}
        reply = json.load(opener.open(f"{url}/v1/{route}", json.dumps(body).encode()))
        rows = sorted(reply["results" if is_reranker else "data"], key=lambda row: row["index"])
        return [row["relevance_score" if is_reranker else "embedding"] for row in rows]

    def run(texts: Sequence[str], batch: int = 1) -> np.ndarray:
        return np.array(
            [row for i in range(0, len(texts), batch) for row in post(texts[i:][:batch])]
        )

    return run


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    lengths = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
    return float(np.mean((a * b).sum(axis=-1) / lengths))


def race(setting: Setting, model: str, count: int) -> None:
    texts, tokenizer = make_texts(model, count), tokenizer_of(model)
    with ExitStack() as stack:
        llm = stack.enter_context(LLM(model))
        ours: Run = llm.embed
        if model == RERANKER:
            tokens = sum(len(tokenizer.encode(QUERY, text)) for text in texts)
            predict = CrossEncoder(model).predict

            def ours(texts: Sequence[str]) -> np.ndarray:
                results = sorted(llm.rerank(QUERY, texts), key=lambda result: result.index)
                return np.array([result.score for result in results])

            def theirs(texts: Sequence[str], batch: int) -> np.ndarray:
                return predict([(QUERY, text) for text in texts], batch_size=batch)
        else:
            tokens = sum(len(tokenizer.encode(text)) for text in texts)
            encode = SentenceTransformer(model).encode

            def theirs(texts: Sequence[str], batch: int) -> np.ndarray:
                return encode(list(texts), batch_size=batch)

        peers = {"sentence-transformers": theirs}
        if model == MINI:
            peers["ONNX Runtime, int8"] = onnx_runner("model_quantized.onnx")
            peers["ONNX Runtime, fp32"] = onnx_runner("model.onnx")
        if model != BASE:  # llama.cpp has no MPNet
            peers["llama.cpp, Q8_0"] = llama_runner(setting, stack, model)
        runs = {"firstword": (ours, "")}
        runs |= {name: at_best_batch(run, texts) for name, run in peers.items()}
        exact = theirs(texts[:32], batch=8)
        times = setting.medians(*(partial(seconds, run, texts) for run, _ in runs.values()))
        print_header(Path(model).name, "Batch", "Tokens/s", "firstword's ratio", "Mean cosine")
        for (name, (run, batch)), taken in zip(runs.items(), times, strict=True):
            quality = cosine(run(texts[:32]), exact)
            print_row(
                name, batch, f"{tokens / taken:,.0f}", f"{taken / times[0]:.2f}", f"{quality:.4f}"
            )


def one_query(setting: Setting) -> None:
    def milliseconds(run: Run) -> float:
        time.sleep(0.3)
        times = []
        for _ in range(300):
            began = time.perf_counter()
            run([QUERY])
            times.append(1000 * (time.perf_counter() - began))
        return statistics.median(times)

    with LLM(MINI) as llm, ExitStack() as stack:
        runs = {
            "firstword": llm.embed,
            "ONNX Runtime, fp32": onnx_runner("model.onnx"),
            "ONNX Runtime, int8": onnx_runner("model_quantized.onnx"),
            "sentence-transformers": SentenceTransformer(MINI).encode,
            "llama.cpp, Q8_0": llama_runner(setting, stack, MINI),
        }
        times = setting.medians(*(partial(milliseconds, run) for run in runs.values()))
    print_header(f"One query of {len(tokenizer_of(MINI).encode(QUERY))} tokens", "ms")
    for name, taken in zip(runs, times, strict=True):
        print_row(name, f"{taken:.2f}")


def peak_memory() -> None:
    """The texts are short, since their number is what could make memory grow."""
    print_header("Texts in `firstword embed`", "Peak memory, MiB")
    # A process's peak counts that of its parent, so a small one must start the command.
    measuring = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)"
    )
    for count in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "texts.jsonl")
            source.write_text("\n".join(map(json.dumps, make_texts(MINI, count, longest=12))))
            command = *FIRSTWORD, "embed", MINI, "--input", source, "--output", f"{folder}/out.npy"
            print_row(f"{count:,}", output_of([sys.executable, "-c", measuring, *command]).strip())


def main() -> None:
    setting = read_arguments(__doc__)
    torch.set_num_threads(THREADS)
    onnxruntime.disable_telemetry_events()
    for model, count in ((MINI, 256), (BASE, 64), (RERANKER, 128)):
        if setting.wants(model):
            race(setting, model, count)
    if setting.wants("query"):
        one_query(setting)
    if setting.wants("memory"):
        peak_memory()


if __name__ == "__main__":
    main()
