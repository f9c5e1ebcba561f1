"""Logits, sampled tokens and log-probabilities are bit-identical to those of the release."""

import json

import pytest

from firstword import LLM
from release.cases import SETTINGS, SMOL_LOGITS, TINY_LOGITS, logits_digest, sampled
from release.models import DATA, SMOL

pytestmark = pytest.mark.slow

LOGITS = json.loads((DATA / "logits.json").read_text())
SAMPLING = json.loads((DATA / "sampling.json").read_text())


def recorded(size):
    return {name: SAMPLING[f"{size}, {name}"] for name in SETTINGS}


@pytest.mark.parametrize("case", TINY_LOGITS)
def test_tiny_logits(case, model_named):
    assert logits_digest(case, model_named) == LOGITS[case]


@pytest.mark.parametrize("case", SMOL_LOGITS)
def test_smol_logits(case, model_named):
    assert logits_digest(case, model_named) == LOGITS[case]


@pytest.mark.parametrize("threads", [1, 2])
def test_tiny_sampling_in_one_batch(model_named, threads):
    with LLM(model_named("llama"), draft="off", threads=threads) as llm:
        assert sampled(llm, "tiny") == recorded("tiny")


@pytest.mark.parametrize("draft", ["off", "lookup", "llama", "qwen2"])
def test_tiny_sampling_with_each_drafter(model_named, draft):
    """Requests run alone as well, since a full step has no room for draft tokens."""
    draft = draft if draft in ("off", "lookup") else str(model_named(draft))
    with LLM(model_named("llama"), draft=draft) as llm:
        for name, expected in recorded("tiny").items():
            assert sampled(llm, "tiny", [name]) == {name: expected}
        assert sampled(llm, "tiny") == recorded("tiny")


def test_smol_sampling_in_one_batch():
    with LLM(SMOL, draft="off") as llm:
        assert sampled(llm, "smol") == recorded("smol")


def test_smol_sampling_with_draft_tokens():
    """Drafting pays when a real model answers one request, and seldom on a tiny model."""
    with LLM(SMOL, draft="lookup") as llm:
        for name, expected in recorded("smol").items():
            assert sampled(llm, "smol", [name]) == {name: expected}
