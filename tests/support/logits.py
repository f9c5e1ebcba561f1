"""Logits from us and from transformers."""

import contextlib
import functools
import inspect
import textwrap
from collections import defaultdict
from itertools import accumulate
from unittest import mock

import numpy as np

from firstword import LLM
from firstword.devices.cpu.stages import STEP_ROWS
from firstword.sampling.sampler import Sampler
from firstword.step import BLOCK_TOKENS, StepPlan

# Prose and code that come with Python.
FOREIGN_TEXT = inspect.getsource(textwrap)


def engine_of(llm):
    return llm._service.router.engine


def plan_for(groups, spans, states=()):
    """Each span is (tokens, first position, block table). Every row gets logits.

    `states` has each sequence's recurrent state to read and to write. By default sequence i has i.
    """
    tokens = [token for span, _, _ in spans for token in span]
    kv_tables = [list(table) for _, _, table in spans]
    states = states or [(index, index) for index in range(len(spans))]
    return StepPlan(
        tokens=tokens,
        positions=[start + i for span, start, _ in spans for i in range(len(span))],
        row_offsets=list(accumulate((len(span) for span, _, _ in spans), initial=0)),
        tables=[states if group.kind == "state" else kv_tables for group in groups],
        logit_rows=list(range(len(tokens))),
    )


def run_chunks(runner, tokens, sizes=(STEP_ROWS,)):
    """The logits of every position, computed in chunks of these sizes in turn."""
    table = range(len(tokens) // BLOCK_TOKENS, -1, -1)
    rows, turn = [], 0
    while len(rows) < len(tokens):
        chunk = tokens[len(rows) :][: sizes[turn % len(sizes)]]
        plan = plan_for(runner.groups, [(chunk, len(rows), table)])
        rows += [row.copy() for row in runner.outputs(plan)]
        turn += 1
    return np.array(rows)


def our_logits(model, tokens, sizes=(STEP_ROWS,), **options):
    with LLM(model, **options) as llm:
        return run_chunks(engine_of(llm).runner, tokens, sizes)


@functools.lru_cache(maxsize=1)
def their_model(model):
    import torch
    import transformers

    settings = {"dtype": torch.float32, "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(model, **settings).eval()


def their_logits(model, tokens):
    import torch

    with torch.no_grad():
        return their_model(model)(torch.tensor([tokens])).logits[0].numpy()


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def mean_kl(expected, got):
    p, q = log_softmax(expected), log_softmax(got)
    return float((np.exp(p) * (p - q)).sum(axis=-1).mean())


def random_tokens(count, seed=0, vocab=301):
    return np.random.default_rng(seed).integers(4, vocab, count).tolist()


def assert_same_bits(a, b):
    np.testing.assert_array_equal(a.view(np.uint32), b.view(np.uint32))


@contextlib.contextmanager
def drawn_logits():
    """Records the raw logits behind every token drawn, by seed and choice."""
    seen, draw = defaultdict(list), Sampler.draw

    def recording(self, logits):
        seen[self._stream].append(logits.tobytes())
        return draw(self, logits)

    with mock.patch.object(Sampler, "draw", recording):
        yield seen
