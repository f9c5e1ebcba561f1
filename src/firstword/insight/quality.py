"""Quality lost to quantization: one model's predictions against another's, on the same text."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from firstword.arrays import Floats
from firstword.errors import FirstwordError
from firstword.progress import progress
from firstword.service.model import OpenModel
from firstword.step import StepPlan

DEFAULT_TEXT = Path(__file__).with_name("evaluation.txt")


@dataclass(frozen=True)
class Quality:
    tokens_scored: int
    kl_divergence: float  # mean, in nats
    kl_divergence_p99: float
    top1_agreement: float
    perplexity: float
    reference_perplexity: float
    bits_per_weight: float
    reference_bits_per_weight: float
    kv_bytes_per_token: int
    reference_kv_bytes_per_token: int


def cut_windows(model: OpenModel, text: str, size: int) -> list[list[int]]:
    """Cuts a text into windows that start as a prompt does: with BOS, if the tokenizer adds it."""
    tokenizer = model.prompts.tokenizer
    start = tokenizer.encode("")[:1]
    tokens = model.prompts.checked_ids(tokenizer.encode(text, add_special_tokens=False), "text")
    step = size - len(start)
    windows = [start + tokens[first : first + step] for first in range(0, len(tokens), step)]
    return [window for window in windows if len(window) > 1]


def compare(
    model: OpenModel, reference: OpenModel, windows: Sequence[list[int]], skip: int = 0
) -> Quality:
    """Scores what each position of each window predicts, but for the first `skip`."""
    if model.prompts.vocab_size != reference.prompts.vocab_size:
        raise FirstwordError(
            "The reference has another vocabulary. Give the same model's original."
        )
    rows = []
    with progress("Evaluating", len(windows)) as advance:
        for window in windows:
            ours, theirs = (_log_probabilities(m, window[:-1], skip) for m in (model, reference))
            for q, p, token in zip(ours, theirs, window[skip + 1 :], strict=True):
                divergence = np.sum(np.exp(p) * (p - q), dtype=np.float64)
                rows.append((divergence, p.argmax() == q.argmax(), -q[token], -p[token]))
            advance()
    if not rows:
        raise FirstwordError("The text is too short: there is no token to predict.")
    table = np.array(rows, np.float64)
    divergence, agreement, loss, reference_loss = table.mean(axis=0).tolist()
    return Quality(
        tokens_scored=len(rows),
        kl_divergence=divergence,
        kl_divergence_p99=float(np.quantile(table[:, 0], 0.99)),
        top1_agreement=agreement,
        perplexity=math.exp(loss),
        reference_perplexity=math.exp(reference_loss),
        bits_per_weight=8 * model.setup.weight_bytes / model.setup.parameters,
        reference_bits_per_weight=8 * reference.setup.weight_bytes / reference.setup.parameters,
        kv_bytes_per_token=model.setup.kv_bytes_per_token,
        reference_kv_bytes_per_token=reference.setup.kv_bytes_per_token,
    )


def _log_probabilities(model: OpenModel, tokens: list[int], skip: int) -> Iterator[Floats]:
    runner = model.runner
    for start in range(0, len(tokens), runner.step_rows):
        chunk = tokens[start : start + runner.step_rows]
        plan = StepPlan.side_by_side(
            runner.groups, [chunk], start, range(max(0, skip - start), len(chunk))
        )
        for logits in runner.outputs(plan):
            shifted = logits - logits.max()
            yield shifted - math.log(np.sum(np.exp(shifted), dtype=np.float64))
