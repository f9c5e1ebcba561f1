"""Makes a report of a recorded request. The terminal and the page both show this one report."""

import base64
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from firstword.arrays import Floats
from firstword.errors import OptionError
from firstword.graph.ops.attention import attention_weights
from firstword.insight.advice import advise
from firstword.insight.limits import Limits
from firstword.insight.recording import AttentionLayer, Recorder
from firstword.request import SamplingParams
from firstword.scheduling.cost import StepSize
from firstword.step import BLOCK_TOKENS

Json = dict[str, Any]
_WEB = Path(__file__).parent.parent / "web"
_HEAT_BYTES = 3 << 20
_CANDIDATES = 5


def make_report(run: Recorder, limits: Limits, layer: int | None, head: int | None) -> Json:
    result, setup, params = run.result, run.service.setup, run.request.params
    ids = result.prompt_token_ids + result.token_ids

    def piece(token: int) -> str:
        return run.service.tokenizer.token_bytes(token).decode(errors="backslashreplace")

    draws = []
    for draw, token in zip(run.draws, result.token_ids, strict=False):
        before, after = _softmax(draw.raw), filtered(draw.adjusted, params)
        top = np.argsort(-draw.raw, kind="stable")[:_CANDIDATES].tolist()
        draws.append(
            {
                "chosen": token,
                "kept": int(np.count_nonzero(after)),
                "candidates": [
                    {
                        "id": t,
                        "piece": piece(t),
                        "before": float(before[t]),
                        "after": float(after[t]),
                    }
                    for t in dict.fromkeys([*top, token])
                ],
                "blocks": draw.blocks,
            }
        )
    return {
        "model": run.service.name,
        "weights": setup.weight_format,
        "kv_cache": run.service.options.kv_cache,
        "text": result.text,
        "token_ids": result.token_ids,
        "prompt_token_ids": result.prompt_token_ids,
        "pieces": list(map(piece, ids)),
        "sampling": {k: getattr(params, k) for k in ("temperature", "top_k", "top_p", "min_p")},
        "seed": str(params.seed),
        "embeddings": [
            _rounded(row) for row in run.embeddings.rows[: len(result.prompt_token_ids)][-8:]
        ],
        "embedded_until": min(len(run.embeddings.rows), len(result.prompt_token_ids)),
        "head": _one_head(run, layer, head),
        "heat": _heat_maps(run.layers),
        "kv": {"block_tokens": BLOCK_TOKENS, "bytes_per_token": setup.kv_bytes_per_token},
        "draws": draws,
        "finish_reason": result.finish_reason,
        "why_it_stopped": _why(run),
        **_times(run, limits),
    }


def as_page(report: Json) -> str:
    """Makes one HTML file. The report is JSON in which nothing can close its script element."""
    parts = {
        "/*STYLE*/": (_WEB / "style.css").read_text(),
        "/*SCRIPT*/": (_WEB / "dom.js").read_text() + (_WEB / "explain.js").read_text(),
        '"REPORT"': json.dumps(report, separators=(",", ":")).replace("<", "\\u003c"),
    }
    page = (_WEB / "explain.html").read_text()
    for name, text in parts.items():  # the report comes last, so that it is never searched
        page = page.replace(name, text, 1)
    return page


def _rounded(values: Floats) -> list[float]:
    return [float(f"{value:.4g}") for value in values.tolist()]


def _softmax(scores: Floats) -> Floats:
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    shares: Floats = weights / weights.sum(axis=-1, keepdims=True)
    return shares


def filtered(logits: Floats, params: SamplingParams) -> Floats:
    """Gives the distribution that the sampler draws from, which it never has to spell out."""
    order = np.argsort(-logits, kind="stable")
    order = order[: 1 if not params.temperature else max(params.top_k or 0, 0) or None]
    shares = _softmax(logits[order].astype(np.float64) / (params.temperature or 1))  # type: ignore[arg-type]
    top_p = 1 if params.top_p is None else params.top_p
    count = len(order) if top_p == 1 else np.searchsorted(np.cumsum(shares), top_p - 1e-6) + 1
    shares = shares[:count][shares[:count] >= shares[0] * (params.min_p or 0)]
    spread = np.zeros(len(logits), np.float32)
    spread[order[: len(shares)]] = shares / shares.sum()
    return spread


def _by_head(rows: list[Floats], dim: int, heads: int = 0) -> Floats:
    """Gives [head, position, dimension], with KV heads repeated for their query heads."""
    own = np.array(rows).reshape(len(rows), -1, dim).swapaxes(0, 1)
    return np.repeat(own, heads // len(own) or 1, axis=0)


def _scores(layer: AttentionLayer) -> Floats:
    """Computes attention's scores again, as [head, query, key], since no kernel keeps them."""
    queries = _by_head(layer.queries.rows, layer.cache.head_dim)
    keys = _by_head(layer.keys.rows, layer.cache.head_dim, len(queries))
    scores: Floats = queries @ keys.swapaxes(1, 2) * layer.scale
    if layer.soft_cap:
        scores = np.tanh(scores / layer.soft_cap) * layer.soft_cap
    ages = np.arange(scores.shape[1])[:, None] - np.arange(scores.shape[1])
    scores[:, (ages < 0) | (ages >= (layer.cache.window or len(ages)))] = -np.inf
    return scores


def _weights(layer: AttentionLayer) -> Floats:
    return attention_weights(_scores(layer), layer.sinks.rows[0] if layer.sinks.rows else None)


def _one_head(run: Recorder, number: int | None, head: int | None) -> Json | None:
    """Follows one head at the prompt's last token: by default, a busy one in the middle layer."""
    numbered = {layer.layer: layer for layer in run.layers}
    if number is not None and number not in numbered:
        raise OptionError(f"--layer must be one with attention: {', '.join(map(str, numbered))}.")
    if not numbered:
        return None
    layer = run.layers[len(run.layers) // 2] if number is None else numbered[number]
    count, dim = min(len(run.request.tokens), len(layer.queries.rows)), layer.cache.head_dim
    scores, weights = (x(layer)[:, count - 1, :count] for x in (_scores, _weights))
    if head is not None and head >= len(scores):
        raise OptionError(f"--head must be below {len(scores)}.")
    # Many heads rest on the first token, or on a sink, when they have nothing to look for.
    head = int((1 - weights[:, 1:].sum(axis=1)).argmin()) if head is None else head
    seen = np.isfinite(scores[head]).nonzero()[0]
    keys, values = (
        _by_head(t.rows, dim, len(scores))[head, seen] for t in (layer.keys, layer.values)
    )
    return {
        "layer": layer.layer,
        "head": head,
        "position": count - 1,
        "scale": layer.scale,
        "soft_cap": layer.soft_cap,
        "positions": seen.tolist(),
        "query": _rounded(_by_head(layer.queries.rows, dim)[head, count - 1]),
        "keys": list(map(_rounded, keys)),
        "values": list(map(_rounded, values)),
        "scores": _rounded(scores[head, seen]),
        "softmax": _rounded(weights[head, seen]),
        "output": _rounded(_by_head(layer.outputs.rows, dim)[head, count - 1]),
    }


def _heat_maps(layers: list[AttentionLayer]) -> list[Json]:
    """Gives each head's lower triangle by rows, with a byte for the square root of each weight."""
    maps, every = [], sum(len(a.queries.rows[0]) // a.cache.head_dim for a in layers)
    for layer in layers:
        size = min(len(layer.queries.rows), math.isqrt(2 * _HEAT_BYTES // every))
        weights = _weights(layer)[(slice(None), *np.tril_indices(size))]
        data = base64.b64encode(np.rint(255 * np.sqrt(weights)).astype(np.uint8).tobytes()).decode()
        about = {"layer": layer.layer, "heads": len(weights), "window": layer.cache.window}
        maps.append(about | {"size": size, "data": data})
    return maps


def _why(run: Recorder) -> str:
    result, last = run.result, run.result.token_ids[-1]
    if result.finish_reason == "length":
        full = len(result.prompt_token_ids + result.token_ids) == run.service.setup.max_context
        return "It reached the context limit." if full else "It reached --max-tokens."
    if last in run.service.defaults.eos_ids:
        return f"The model chose token {last}, which ends an answer."
    return "The text reached a --stop string."


def _times(run: Recorder, limits: Limits) -> Json:
    timings, prompt = run.result.timings, len(run.request.tokens)
    sizes, done = {"prefill": StepSize(steps=0), "decode": StepSize(steps=0)}, 0
    for rows in run.embeddings.steps:
        name = "prefill" if done < prompt else "decode"
        size = sizes[name].plus(done, rows, int(done + rows >= prompt))
        sizes[name], done = size._replace(steps=size.steps + 1), done + rows
    first = run.prefill_seconds_by_operation
    later = {name: total - first[name] for name, total in run.seconds_by_operation.items()}
    spent = {"prefill": first, "decode": {name: s for name, s in later.items() if s}}
    phases: list[Json] = [
        {"name": "tokenizing", "seconds": run.tokenizing_s},
        {"name": "queue", "seconds": timings.queue_s},
    ]
    for name, seconds in (
        ("prefill", timings.prefill_s),
        ("decode", timings.total_s - timings.ttft_s),
    ):
        if sizes[name].rows:
            least_s, bound = limits.least_seconds(run.service.setup.step, sizes[name])
            rest = {"scheduling and text": max(0, seconds - sum(spent[name].values()))}
            phases.append(
                {
                    "name": name,
                    "seconds": seconds,
                    "tokens": sizes[name].rows,
                    "steps": sizes[name].steps,
                    "least_seconds": least_s,
                    "bound": bound,
                    "operations": sorted(
                        {**spent[name], **rest}.items(), key=lambda item: -item[1]
                    ),
                }
            )
    # Without a KV cache, each token of the answer would take a pass over all before it.
    uncached = sum(range(prompt, prompt + len(run.result.token_ids)))
    saved_s = (uncached - done) * timings.prefill_s / prompt
    cache = {"tokens_computed": done, "tokens_without_cache": uncached, "seconds_saved": saved_s}
    summary = f"The first token came after {(run.tokenizing_s + timings.ttft_s) * 1000:,.0f} ms"
    summary += f", and the rest at {1 / timings.tpot_s:.1f} tokens/s." if timings.tpot_s else "."
    return {
        "summary": summary,
        "advice": advise(phases, run.service.setup, run.service.options),
        "phases": phases,
        "cache": cache,
        "limits": vars(limits),
    }
