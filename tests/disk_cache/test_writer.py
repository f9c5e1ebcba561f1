"""A disk that cannot keep up costs hits, and never a growing backlog."""

import threading

import numpy as np
import pytest

from firstword.disk_cache import writer as writers
from firstword.disk_cache.store import KVStore
from support.waiting import wait_until


class StalledStore(KVStore):
    """Its writes wait for `go`. It records how many entries each write and touch had."""

    def __init__(self, folder):
        super().__init__(folder)
        self.go, self.writes, self.touches = threading.Event(), [], []

    def write(self, entries, *arguments):
        self.writes.append(len(entries))
        self.go.wait()
        return super().write(entries, *arguments)

    def touch(self, uses):
        self.touches.append(len(uses))
        super().touch(uses)


def entry(number):
    return f"{number:040}", np.full(16, number, np.uint8), number


@pytest.fixture
def stalled(tmp_path):
    """Gives a writer that is stuck in its first entry, with 200 more waiting."""
    store = StalledStore(tmp_path)
    writer = writers.Writer(store, "model", 1 << 30)
    writer.write([entry(0)])
    wait_until(lambda: store.writes)
    for number in range(1, 201):
        writer.write([entry(number)])
    yield store, writer
    store.go.set()
    writer.close()


def test_changes_that_wait_together_share_a_transaction(stalled):
    store, writer = stalled
    store.go.set()
    wait_until(lambda: writer.written_bytes == 201 * 16)
    assert store.writes == [1, 128, 72]
    assert all(np.array_equal(store.read(key), data) for key, data, _ in map(entry, range(201)))


@pytest.mark.parametrize(
    ("limit", "value"), [("_LONGEST_LAG_S", 1e-9), ("_MOST_WAITING_BYTES", 16)]
)
def test_a_writer_that_is_behind_takes_nothing_until_it_has_caught_up(
    stalled, monkeypatch, limit, value
):
    store, writer = stalled
    monkeypatch.setattr(writers, limit, value)
    assert not writer.has_room(16)
    writer.touch([(entry(0)[0], 7)])
    store.go.set()
    wait_until(lambda: writer.written_bytes == 201 * 16 and writer.has_room(16))
    writer.touch([(entry(0)[0], 8), (entry(1)[0], 8)])
    writer.close()
    assert store.touches == [2]


def test_a_backlog_does_not_outlive_its_model(stalled, monkeypatch):
    store, writer = stalled
    monkeypatch.setattr(writers, "_CLOSING_TIMEOUT_S", 0)
    writer.close()
    store.go.set()
    writer._thread.join()
    assert store.writes == [1]
