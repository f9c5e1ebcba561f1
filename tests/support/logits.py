"""Logits from us and from transformers."""

import contextlib
import functools
import inspect
import textwrap
from collections import defaultdict
from dataclasses import replace
from itertools import accumulate
from unittest import mock

import numpy as np

from firstword import LLM
from firstword.devices.cpu.isa import choose_isa
from firstword.devices.cpu.runner import CpuRunner
from firstword.devices.cpu.stages import STEP_ROWS
from firstword.engine.tasks import Generate
from firstword.parallel.remote import RemoteRunner
from firstword.speculation.draft_model import ModelDrafter
from firstword.step import BLOCK_TOKENS, Sample, StepPlan
from support.waiting import wait_until

# Prose and code that come with Python.
FOREIGN_TEXT = inspect.getsource(textwrap)


def engine_of(llm):
    return llm._service._router.engine


def assert_no_block_is_held(*engines):
    caches = [cache for engine in engines for cache in engine.scheduler.caches]
    drafters = [getattr(engine, "drafter", None) for engine in engines]  # a closed one has none
    caches += [d.cache for d in drafters if isinstance(d, ModelDrafter)]
    for cache in caches:
        assert cache.pool.num_used == 0
        cache.pool.audit()


def wait_for_release(*engines):
    """A KV transfer's blocks are released on each engine's own thread, after the answer ends."""
    wait_until(lambda: not any(c.pool.num_used for e in engines for c in e.scheduler.caches))
    assert_no_block_is_held(*engines)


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


def load_their_model(model):
    import torch
    import transformers

    settings = {"dtype": torch.float32, "experts_implementation": "eager"}
    if getattr(transformers.AutoConfig.from_pretrained(model), "attn_logit_softcapping", None):
        settings["attn_implementation"] = "eager"  # the default one ignores the cap
    return transformers.AutoModelForCausalLM.from_pretrained(model, **settings).eval()


their_model = functools.lru_cache(maxsize=1)(load_their_model)  # for callers that do not change it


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
    """Records the raw logits behind every token that joins an answer, by seed and choice.

    A local runner samples as usual, and its logits are copied out of the step. Ranks are asked for
    their logits instead of tokens, and those are sampled here.
    """
    seen, logits_of, rows, isa = defaultdict(list), {}, defaultdict(list), choose_isa()
    take_samples, go_through = CpuRunner._samples, CpuRunner._go_through
    advance = Generate.advance

    def remember(plan, samples, logits):
        for draw, sample, row in zip(plan.draws, samples, logits, strict=True):
            if draw.given_token is None:
                logits_of[id(sample)] = sample, row  # holding the sample keeps its id unique
        return samples

    def copying_slice(self, pauses, plan, head_rows):
        go_through(self, pauses, plan, head_rows)
        rows[self] += [row.tobytes() for row in self._output_rows[:head_rows]]

    def local_samples(self, plan):
        rows[self] = [row.tobytes() for row in self._output_rows[: len(plan.logit_rows)]]
        return remember(plan, take_samples(self, plan), rows.pop(self))

    def remote_start(self, plan):
        wait = self._send(replace(plan, draws=()))

        def finish():
            logits = wait()["parts"]
            pairs = zip(logits, plan.draws, strict=True)
            samples = [Sample(*isa.sample(np.frombuffer(x, np.float32), d)) for x, d in pairs]
            return remember(plan, samples, logits)

        return finish

    def recording_advance(self, job, samples, draft_tokens):
        before = len(job.sequence.tokens)
        reason = advance(self, job, samples, draft_tokens)
        logits = [logits_of.pop(id(sample))[1] for sample in samples]
        seen[self.sampler._seed, self.sampler._choice] += logits[
            : len(job.sequence.tokens) - before
        ]
        return reason

    with (
        mock.patch.object(CpuRunner, "_go_through", copying_slice),
        mock.patch.object(CpuRunner, "_samples", local_samples),
        mock.patch.object(RemoteRunner, "start", remote_start),
        mock.patch.object(Generate, "advance", recording_advance),
    ):
        yield seen
