"""Packed weights are kept on disk, and are packed again when they are stale or damaged."""

import errno
import json
import logging
import os
import subprocess
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from firstword import LLM, OptionError
from firstword.checkpoint import store
from firstword.worker.weights import WeightLoader
from support.checkpoints import copy_of, edit_json
from support.commands import FIRSTWORD, assert_short_error, firstword
from support.logits import FOREIGN_TEXT, assert_same_bits, our_logits, random_tokens

pytestmark = pytest.mark.slow

TOKENS = random_tokens(20)


@pytest.fixture
def start(tiny_llama, tmp_path):
    """Gives the logits, and whether the weights had to be packed."""

    def start(**options):
        options = {"weights": "q4", "cache_dir": tmp_path / "cache"} | options
        with mock.patch.object(
            WeightLoader, "_pack", autospec=True, side_effect=WeightLoader._pack
        ) as pack:
            return our_logits(start.model, TOKENS, **options), pack.called

    start.model = copy_of(tiny_llama, tmp_path)
    start.entries = lambda: sorted((tmp_path / "cache/packed").glob("*.packed*"))
    return start


def test_a_second_start_packs_nothing_and_is_bit_identical(start):
    (first, packed), (second, again) = start(kv_cache="turbo4"), start(kv_cache="turbo4")
    assert (packed, again, len(start.entries())) == (True, False, 2)
    assert_same_bits(second, first)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[1000:],
        lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        lambda data: data[:-30] + b"\xff" * 30,
    ],
)
def test_a_damaged_entry_is_rebuilt(start, damage):
    expected, _ = start()
    [entry] = start.entries()
    entry.write_bytes(damage(entry.read_bytes()))
    entry.with_name(f"{entry.name}.1234.part").write_text("left by a killed run")
    logits, packed = start()
    assert_same_bits(logits, expected)
    assert packed and not start()[1] and start.entries() == [entry]


def test_a_changed_source_or_format_replaces_its_entry(start, monkeypatch):
    before, _ = start()
    tensors = load_file(start.model / "model.safetensors")
    tensors["lm_head.weight"][-1] *= 2
    save_file(tensors, start.model / "model.safetensors")
    after, packed = start()
    assert packed and not np.array_equal(after, before)
    edit_json(start.model / "config.json", rms_norm_eps=0.1)  # calibration depends on it
    assert start()[1]
    monkeypatch.setattr(store, "FORMAT", store.FORMAT + 1)
    assert start()[1] and len(start.entries()) == 1


def test_a_calibration_file_has_its_own_entry(start, tmp_path):
    usual, _ = start()
    text = tmp_path / "text"
    text.write_text(FOREIGN_TEXT * 5)
    own, packed = start(calibration=text)
    assert packed and not np.array_equal(own, usual) and not start()[1]
    text.write_text(FOREIGN_TEXT * 5, encoding="utf-16", newline="\r\n")
    assert not start(calibration=text)[1]
    text.write_text("too short")
    with pytest.raises(OptionError, match="at least 64"):
        start(calibration=text)
    with pytest.raises(OptionError, match="absent"):
        LLM(start.model, calibration=tmp_path / "absent")


def test_an_unwritable_or_full_disk_costs_only_the_caching(start, tmp_path, caplog):
    caplog.set_level(logging.WARNING)
    (tmp_path / "file").touch()
    unwritable, _ = start(cache_dir=tmp_path / "file/cache")
    with mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "No space left")):
        full, _ = start()
    assert start.entries() == [] and caplog.text.count("Cannot keep packed weights") == 2
    assert_same_bits(unwritable, start()[0])
    assert_same_bits(full, start()[0])
    assert_short_error(firstword("pull", start.model, "--cache-dir", tmp_path / "file"), "not kept")


def test_processes_pack_at_once_then_list_and_clear(start, tmp_path):
    where = ["--cache-dir", tmp_path / "cache"]
    pulls = [
        subprocess.Popen([*FIRSTWORD, "pull", start.model, "--weights=q4", *where])
        for _ in range(3)
    ]
    assert [pull.wait(120) for pull in pulls] == [0, 0, 0]
    assert not start()[1]
    [listed] = json.loads(firstword("cache", "--json", *where).stdout)
    assert (listed["kind"], listed["bytes"]) == ("q4 weights", start.entries()[0].stat().st_size)
    assert str(start.model) in firstword("cache", *where).stdout
    firstword("cache", "clear", "another/model", *where)
    assert len(start.entries()) == 1
    firstword("cache", "clear", *where)
    assert start.entries() == []


def test_a_model_larger_than_memory_is_packed_straight_into_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "available_bytes", lambda: 0)
    monkeypatch.setattr(store, "reserve", None)
    for fill in (lambda data: data.fill(7), None):
        label = store.Label("model", "kind", tmp_path)
        data = store.Store(tmp_path).fetch(label, "key", "stamp", 3 << 20, fill)
        assert data.min() == data.max() == 7
