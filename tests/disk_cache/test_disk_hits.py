"""A prompt's KV is found again on disk, and gives the bits that computing it gives."""

import contextlib
import errno
import json
import os
import signal
import stat
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from safetensors.numpy import load_file, save_file

from firstword import LLM, OptionError, SamplingParams
from firstword.devices.cpu.runner import CpuRunner
from firstword.disk_cache import cache, tier
from firstword.disk_cache.cache import DiskCache
from firstword.disk_cache.store import KVStore
from support.checkpoints import copy_of, edit_json
from support.commands import FIRSTWORD, firstword
from support.logits import assert_no_block_is_held, drawn_logits, engine_of, random_tokens
from support.serving import serving
from support.waiting import wait_until

PROMPT = random_tokens(300)
RECURRENT = "qwen3_5_text", "granitemoehybrid", "lfm3"
WHOLE_HIT = 288
KV_FORMATS = ["f16", "q8", "turbo4", "turbo3", "q8/turbo4"]

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _reading_always_pays(monkeypatch):
    """A tiny model may well compute faster than a disk reads."""
    monkeypatch.setattr(DiskCache, "is_quicker", lambda *_: True)
    monkeypatch.setattr(tier, "_LEAST_PATIENCE_S", 600)
    monkeypatch.setattr(tier, "_LONGEST_SILENCE_S", 600)


def ask(llm, prompt=PROMPT, **settings):
    """Gives the answer with the logits behind it, and the number of cached tokens."""
    params = SamplingParams(seed=1, max_tokens=20, ignore_eos=True, **settings)
    with drawn_logits() as logits:
        [result] = llm.generate([prompt], params)
    return (result.token_ids, result.prompt_logprobs, dict(logits)), result.cached_tokens


@pytest.fixture
def start(tiny_llama, tmp_path):
    """Starts afresh, asks once and closes."""

    def start(model=tiny_llama, prompt=PROMPT, settings=None, **options):
        with LLM(model, **start.options | options) as llm:
            engine, asked = engine_of(llm), ask(llm, prompt, **settings or {})
        assert_no_block_is_held(engine)
        return asked

    start.options = {"cache_dir": tmp_path / "cache", "disk_cache": "50MiB"}
    start.files = lambda: sorted((tmp_path / "cache/kv").glob("*/*"))
    return start


@contextlib.contextmanager
def hanging_disk(good_reads):
    """After that many reads, each one waits until `is_back` is set or the `with` ends."""
    disk, read = SimpleNamespace(reads=0, is_back=False), KVStore.read

    def hanging_read(store, key):
        disk.reads += 1
        wait_until(lambda: disk.reads <= good_reads or disk.is_back, seconds=120)
        return read(store, key)

    with mock.patch.object(KVStore, "read", hanging_read):
        try:
            yield disk
        finally:
            disk.is_back = True


@pytest.mark.parametrize("kv_cache", KV_FORMATS)
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text", "deepseek_v3", *RECURRENT])
def test_a_hit_after_a_restart_has_the_same_bits(start, tiny_of, family, kv_cache):
    options = {"model": tiny_of(family), "kv_cache": kv_cache}
    expected, _ = start(disk_cache=None, **options)
    assert not start.files()
    assert start(**options) == (expected, 0)
    # A recurrent model leaves its snapshot a block before the prompt's last edge.
    assert start(**options) == (expected, WHOLE_HIT - 16 if family in RECURRENT else WHOLE_HIT)

    next_turn = PROMPT + expected[0] + random_tokens(30, seed=5)
    answer, cached = start(prompt=next_turn, **options)
    assert cached > WHOLE_HIT
    assert answer == start(prompt=next_turn, disk_cache=None, **options)[0]


@pytest.mark.parametrize("layout", ["tensor_parallel", "pipeline_parallel", "prefill_replicas"])
def test_ranks_write_and_read_their_blocks(start, layout):
    expected, _ = start(disk_cache=None)
    options = {"replicas": 2, layout: 1} if layout == "prefill_replicas" else {layout: 2}
    assert start(**options) == (expected, 0)
    assert start(**options) == (expected, WHOLE_HIT)


def test_a_hit_after_eviction(start, tiny_llama):
    with LLM(tiny_llama, kv_memory="384tokens", **start.options) as llm:
        expected, _ = ask(llm)
        ask(llm, random_tokens(350, seed=1))
        wait_until(lambda: len(start.files()) >= 18 + 21)
        assert ask(llm) == (expected, WHOLE_HIT)
        assert engine_of(llm).disk.hit_tokens > 250


def test_prompt_log_probabilities_are_still_computed(start):
    start()
    scoring = {"prompt_logprobs": 1}
    assert start(settings=scoring)[0] == start(settings=scoring, disk_cache=None)[0]


def test_no_hit_across_salts_formats_settings_or_weights(start, tiny_llama, tmp_path):
    model = copy_of(tiny_llama, tmp_path)
    start(model, settings={"cache_salt": "ours"})
    assert start(model, settings={"cache_salt": "ours"})[1] == WHOLE_HIT
    assert start(model, settings={"cache_salt": "theirs"})[1] == start(model)[1] == 0
    assert start(model, kv_cache="q8")[1] == start(model, weights="full")[1] == 0
    edit_json(model / "config.json", rms_norm_eps=0.1)
    assert start(model)[1] == 0
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][60:100] *= 2
    save_file(tensors, model / "model.safetensors")
    assert start(model)[1] == 0


DAMAGES = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "overwritten": lambda path: path.write_bytes(b"\xff" * 64 + path.read_bytes()[64:]),
    "removed": lambda path: path.unlink(),
    "never finished": lambda path: path.rename(path.with_suffix(".part")),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_costs_only_the_hit_and_is_written_again(start, damage):
    expected, _ = start()
    for path in start.files()[::3]:
        DAMAGES[damage](path)
    answer, cached = start()
    assert answer == expected and cached < WHOLE_HIT
    assert start() == (expected, WHOLE_HIT)


def test_a_damaged_index_or_a_full_disk_costs_only_the_hit(start, tmp_path, caplog):
    expected, _ = start(disk_cache=None)
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch.object(KVStore, "_write_file", side_effect=full):
        assert start() == (expected, 0)
    assert caplog.text.count("No space left") == 1 and not start.files()
    (tmp_path / "cache/kv/index.sqlite").write_bytes(b"not a database" * 100)
    assert start()[0] == start()[0] == expected
    assert start() == (expected, WHOLE_HIT)


def test_a_read_that_would_be_slower_than_computing_is_skipped(start, tiny_llama, monkeypatch):
    expected, _ = start()
    monkeypatch.setattr(DiskCache, "is_quicker", lambda *_: False)
    with LLM(tiny_llama, **start.options) as llm:
        llm.generate("a")  # it needs a timed step to compare with
        assert ask(llm) == (expected, 0)


def test_other_requests_go_on_while_the_disk_hangs(start, tiny_llama):
    start()
    with LLM(tiny_llama, **start.options) as llm, hanging_disk(good_reads=0) as disk:
        service, params = llm._service, SamplingParams(max_tokens=5)
        waiting = service.submit(service.prepare([PROMPT], params))
        wait_until(lambda: disk.reads)
        assert llm.generate("something else", params)[0].token_ids
        assert engine_of(llm).disk.is_reading
        disk.is_back = True
        assert waiting.results()[0].cached_tokens == WHOLE_HIT


def test_a_hanging_read_gives_its_blocks_to_a_running_answer(start, tiny_llama):
    start()
    options = start.options | {"kv_memory": "512tokens"}
    short = SamplingParams(max_tokens=5, seed=1)
    with LLM(tiny_llama, **options) as llm, hanging_disk(good_reads=4) as disk:
        service, engine = llm._service, engine_of(llm)
        waiting = service.submit(service.prepare([PROMPT], short))
        wait_until(lambda: disk.reads == 5)
        long = SamplingParams(max_tokens=500, ignore_eos=True)
        running = service.submit(service.prepare("a", long))
        wait_until(lambda: engine.counters.generated_tokens >= 500, seconds=30)
        disk.is_back = True
        assert len(running.results()[0].token_ids) == 500 and not engine.scheduler.num_preemptions
        assert waiting.results()[0].token_ids == llm.generate([PROMPT], short)[0].token_ids
    assert_no_block_is_held(engine)


@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_read_that_hangs_is_given_up_for_computing(start, tiny_llama, monkeypatch, has_stepped):
    expected, _ = start()
    start(prompt=(other := random_tokens(300, seed=1)))
    with LLM(tiny_llama, **start.options) as llm, hanging_disk(good_reads=4) as disk:
        service, engine = llm._service, engine_of(llm)
        if has_stepped:
            llm.generate("a", SamplingParams(max_tokens=1))
        params = SamplingParams(seed=1, max_tokens=20, ignore_eos=True)
        own = service.submit(service.prepare([PROMPT], params))
        wait_until(lambda: disk.reads == 5)
        sharing = service.submit(service.prepare([PROMPT], params))
        monkeypatch.setattr(tier, "_LEAST_PATIENCE_S", 0.05)
        if not has_stepped:
            monkeypatch.setattr(tier, "_LONGEST_SILENCE_S", 0.05)
        generated_tokens = 41 if has_stepped else 40
        wait_until(lambda: engine.counters.generated_tokens >= generated_tokens, seconds=30)
        [first], [second] = own.results(), sharing.results()
        assert first.token_ids == second.token_ids == expected[0]
        assert min(first.cached_tokens, second.cached_tokens) == 4 * 16
        assert ask(llm, other)[1] == 0 and not engine.disk.is_reading
        disk.is_back = True
        wait_until(lambda: not service._disk_cache._unread_bytes)
        assert ask(llm) == (expected, WHOLE_HIT)  # the late block has overwritten nothing
    assert_no_block_is_held(engine)


def test_entries_are_read_ahead_within_a_bound(start, monkeypatch):
    expected, _ = start()
    asked, leads, read, read_ahead = [], [], KVStore.read, KVStore.read_ahead

    def note_and_read(store, key):
        if key in asked:
            leads.append(len(asked) - asked.index(key))
        return read(store, key)

    monkeypatch.setattr(cache, "_READ_AHEAD_BYTES", 4 * (start.files()[0].stat().st_size - 16))
    monkeypatch.setattr(KVStore, "read", note_and_read)
    monkeypatch.setattr(KVStore, "read_ahead", lambda *a: asked.append(a[1]) or read_ahead(*a))
    assert start() == (expected, WHOLE_HIT)
    assert leads == [4] * 15 + [3, 2, 1]


def test_a_writer_killed_in_mid_write_costs_only_the_hit(start, tiny_llama):
    expected, _ = start(disk_cache=None)
    script = f"""
import itertools, os, signal, sys, firstword
from firstword.disk_cache import store
checksum, count = store._checksum, itertools.count()
def die_before_the_sixth_checksum(key, data):
    if next(count) == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    return checksum(key, data)
store._checksum = die_before_the_sixth_checksum
with firstword.LLM(sys.argv[1], cache_dir=sys.argv[2], disk_cache="50MiB") as llm:
    llm.generate([{PROMPT}])
"""
    command = [sys.executable, "-c", script, tiny_llama, start.options["cache_dir"]]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert sorted(path.suffix for path in start.files()) == [""] * 5 + [".part"]
    answer, cached = start()
    assert answer == expected and cached <= 5 * 16
    assert start() == (expected, WHOLE_HIT)
    assert not any(path.suffix for path in start.files())


def test_it_keeps_to_its_size_and_drops_the_oldest_first(start):
    start()
    size = sum(path.stat().st_size + 4096 for path in start.files()) * 5 // 2
    prompts = [PROMPT, random_tokens(300, seed=1), PROMPT, random_tokens(300, seed=2)]
    for prompt in prompts:
        start(prompt=prompt, disk_cache=str(size))
        assert sum(path.stat().st_size for path in start.files()) <= size
    assert start(disk_cache=str(size))[1] == WHOLE_HIT
    assert 0 < start(prompt=prompts[1], disk_cache=str(size))[1] < WHOLE_HIT  # its start is left


def test_only_its_owner_can_read_it(start, tmp_path):
    start()
    for path in [tmp_path / "cache/kv", *start.files()]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_processes_share_it_and_the_cache_command_clears_it(start, tiny_llama, tmp_path):
    folder = f"--cache-dir={tmp_path / 'cache'}"
    command = ["run", tiny_llama, "abc " * 100, "--seed=1", "--max-tokens=9", "--json", folder]
    command.append("--disk-cache=50MiB")
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "env": os.environ}
    together = [subprocess.Popen([*FIRSTWORD, *map(str, command)], **quiet) for _ in range(3)]
    first, *others = (json.loads(process.communicate()[0]) for process in together)
    assert all(other["token_ids"] == first["token_ids"] for other in others)
    answer, cached = start(prompt=first["prompt_token_ids"])
    assert answer[0][:9] == first["token_ids"] and cached >= 400

    listed = json.loads(firstword("cache", "--json", folder).stdout)
    [size] = (entry["bytes"] for entry in listed if entry["kind"] == "KV of prompts")
    assert size >= sum(path.stat().st_size for path in start.files()) > 0
    assert firstword("cache", "clear", folder).returncode == 0 and not start.files()


def test_entries_that_the_index_has_lost_are_cleared_too(start, tmp_path):
    start()
    (tmp_path / "cache/kv/index.sqlite").write_bytes(b"")
    assert firstword("cache", "clear", f"--cache-dir={tmp_path / 'cache'}").returncode == 0
    assert not start.files()


@pytest.mark.parametrize("method", ["read_blocks", "write_blocks"])
def test_a_fault_in_copying_blocks_costs_only_the_hit(start, method):
    expected, _ = start(disk_cache="50MiB" if method == "write_blocks" else None)
    with mock.patch.object(CpuRunner, method, side_effect=MemoryError) as copy:
        assert start() == (expected, 0) and copy.called


def test_a_thread_that_outlives_the_main_one_gets_its_hit(start, tiny_llama):
    start()
    script = f"""
import sys, threading, firstword
llm = firstword.LLM(sys.argv[1], cache_dir=sys.argv[2], disk_cache="50MiB")
def ask():
    threading.main_thread().join()
    print(llm.generate([{PROMPT}])[0].cached_tokens)
threading.Thread(target=ask).start()
"""
    command = [sys.executable, "-c", script, tiny_llama, start.options["cache_dir"]]
    assert int(subprocess.check_output(command)) == WHOLE_HIT


def test_a_server_counts_its_hits(start, tiny_llama):
    start()
    with serving(tiny_llama, **start.options) as server:
        reply = server.complete(PROMPT, max_tokens=1)
        assert reply.usage.prompt_tokens_details.cached_tokens == WHOLE_HIT
        assert server.metric("disk_hit_tokens_total") == WHOLE_HIT


@pytest.mark.parametrize("options", [{"disk_cache": "lots"}, {"prefix_cache": False}])
def test_a_wrong_option_is_refused(start, options):
    with pytest.raises(OptionError, match=r"disk.cache"):
        start(**options)
