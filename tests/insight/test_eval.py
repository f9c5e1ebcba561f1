import json

import numpy as np
import pytest

from firstword.insight.quality import DEFAULT_TEXT
from firstword.worker.weights import _CALIBRATION_TEXT
from support.checkpoints import SMOL, tiny_tokenizer
from support.commands import assert_short_error, firstword
from support.gguf_files import convert
from support.logits import FOREIGN_TEXT, log_softmax, mean_kl, our_logits, their_logits

pytestmark = pytest.mark.slow


def test_figures_equal_those_from_transformers_logits(tiny_llama, tmp_path):
    text = tmp_path / "text"
    text.write_text(FOREIGN_TEXT[:400], encoding="utf-8-sig", newline="\r\n")
    flags = ["--text", text, "--weights=q4", "--kv-cache=q8", "--window=1024", "--json"]
    found = json.loads(firstword("eval", tiny_llama, *flags).stdout)

    tokens = tiny_tokenizer().encode(FOREIGN_TEXT[:400]).ids
    theirs = their_logits(tiny_llama, tokens[:-1])
    ours = our_logits(tiny_llama, tokens[:-1], weights="q4", kv_cache="q8")
    assert found["tokens_scored"] == len(ours)
    assert found["kl_divergence"] == pytest.approx(mean_kl(theirs, ours), rel=0.01)
    assert found["top1_agreement"] == pytest.approx(
        (ours.argmax(1) == theirs.argmax(1)).mean(), abs=0.01
    )
    for key, logits in (("perplexity", ours), ("reference_perplexity", theirs)):
        loss = -log_softmax(logits)[np.arange(len(logits)), tokens[1:]].mean()
        assert found[key] == pytest.approx(np.exp(loss), rel=0.001)


def test_the_table_for_a_real_model():
    table = firstword("eval", SMOL, "--kv-cache", "q8/turbo4").stdout
    # 30 layers of 3 heads: 64 + 2 bytes of key and 32 + 2 of value, against 4 x 64.
    assert all(word in table for word in ("KL divergence", "8.51", "16.01", "9,000", "23,040"))


def test_a_gguf_file_against_its_original(tiny_llama, tmp_path):
    path = convert(tiny_llama, tmp_path / "model.gguf")
    found = json.loads(firstword("eval", path, "--reference", tiny_llama, "--json").stdout)
    assert found["kl_divergence"] < 1e-6 and found["top1_agreement"] == 1
    assert_short_error(firstword("eval", path, "--reference", SMOL), "another vocabulary")


def test_an_empty_text_is_refused(tiny_llama, tmp_path):
    (tmp_path / "empty").touch()
    assert_short_error(firstword("eval", tiny_llama, "--text", tmp_path / "empty"), "too short")


def test_the_default_text_shares_no_phrase_with_the_calibration_text():
    def phrases(path):
        words = path.read_text().split()
        return {tuple(words[i : i + 4]) for i in range(len(words) - 3)}

    assert not phrases(DEFAULT_TEXT) & phrases(_CALIBRATION_TEXT)
