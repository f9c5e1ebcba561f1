"""What a change to the store costs does not depend on how many entries it has."""

import sqlite3

import numpy as np
import pytest

from firstword.disk_cache.store import KVStore
from support.peak_memory import traced_bytes

BLOCK = np.zeros(16, np.uint8)
ENTRY_BYTES = 4096 + 16


def write(store, numbers, room, model="model"):
    entries = [(f"{number:040}", BLOCK, number) for number in numbers]
    assert store.write(entries, model, room * ENTRY_BYTES) == 16 * len(numbers)


@pytest.fixture
def stores(tmp_path):
    """Two full stores, by their numbers of entries."""
    stores = {count: KVStore(tmp_path / str(count)) for count in (100, 1000)}
    for count, store in stores.items():
        write(store, range(count), room=count)
    return stores


def test_evicting_takes_as_many_of_sqlites_steps_in_a_large_store(stores, monkeypatch):
    connect, steps = sqlite3.connect, []

    def counting(*arguments, **keywords):
        index = connect(*arguments, **keywords)
        index.set_progress_handler(lambda: steps.append(count), 1)
        return index

    monkeypatch.setattr(sqlite3, "connect", counting)
    for count, store in stores.items():
        write(store, range(count, count + 10), room=count)
        assert not store.has(f"{9:040}") and store.has(f"{10:040}")
    assert 0 < steps.count(1000) < 1.1 * steps.count(100)


def test_clearing_a_model_holds_no_list_of_its_entries(stores):
    write(store := stores[1000], [1000], room=1001, model="other")
    _, peak_bytes = traced_bytes(lambda: store.clear("model"))
    assert peak_bytes < 20_000
    assert store.bytes_by_model() == {"other": ENTRY_BYTES}
    assert len(list(store.folder.glob("*/*"))) == 1
