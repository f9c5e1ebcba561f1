"""How memory is divided among the cache groups."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstword import OptionError
from firstword.config import EngineOptions
from firstword.scheduling.scheduler import Scheduler
from firstword.scheduling.sequence import Sequence
from firstword.step import CacheGroup, window_blocks_held
from firstword.worker.memory import room_for_pools, size_groups

MIB, STEP_ROWS = 1 << 20, 256
GROUPS = {
    "full": CacheGroup("full", block_bytes=50_000),
    "narrow": CacheGroup("window", window=45, block_bytes=8192),
    "window": CacheGroup("window", window=512, block_bytes=250_000),
    "state": CacheGroup("state", block_bytes=2_000_000),
}
KINDS = ["full", "window", "state", "full window", "full state", "window state", " ".join(GROUPS)]
each_combination = pytest.mark.parametrize("kinds", KINDS)
SIZES = st.floats(15, 33).map(lambda exponent: int(2**exponent))


def sized(kinds, context=4096, left=1 << 40, **options):
    return size_groups(
        [GROUPS[kind] for kind in kinds.split()],
        EngineOptions.resolve(options),
        model="model",
        model_context=context,
        step_rows=STEP_ROWS,
        left=left,
    )


def least_bytes(kinds):
    """One block of each KV group, and the two states that one sequence can hold."""
    return sum(GROUPS[kind].block_bytes * (2 if kind == "state" else 1) for kind in kinds.split())


def assert_one_sequence_reaches(groups, context, prompt_length):
    scheduler, sequence = Scheduler(groups, step_rows=STEP_ROWS), Sequence([0] * prompt_length)
    scheduler.add(sequence)
    while sequence.num_computed_tokens < context:
        [chunk] = scheduler.schedule().chunks
        scheduler.record(chunk)
        if chunk.reaches_end:
            sequence.tokens.append(0)
    assert scheduler.num_preemptions == 0


@each_combination
@settings(max_examples=300)
@given(size=SIZES, context=st.sampled_from([100, 4096, 131072]))
def test_the_groups_take_no_more_than_the_bytes_asked_for(kinds, size, context):
    if size < least_bytes(kinds):
        with pytest.raises(OptionError, match="at least 16 tokens"):
            sized(kinds, context, kv_memory=size)
        return
    groups, limit = sized(kinds, context, kv_memory=size)
    assert sum(group.nbytes for group in groups) <= size
    assert all(group.num_blocks for group in groups) and 16 <= limit <= context
    assert [replace(group, num_blocks=0) for group in groups] == [GROUPS[k] for k in kinds.split()]


@each_combination
@given(left=SIZES.map(lambda size: size + 192 * MIB))
def test_by_default_the_groups_take_what_is_left_or_else_their_least(kinds, left):
    groups, limit = sized(kinds, left=left)
    assert sum(group.nbytes for group in groups) <= max(room_for_pools(left), least_bytes(kinds))
    assert all(group.num_blocks for group in groups) and limit >= 16


@each_combination
@settings(max_examples=25)
@given(
    spare=st.integers(0, 25 * MIB),
    tokens=st.none() | st.integers(1, 1400),
    prompt_length=st.integers(1, 1200),
)
def test_one_sequence_can_reach_the_context_limit(kinds, spare, tokens, prompt_length):
    kv_memory = f"{tokens}tokens" if tokens else least_bytes(kinds) + spare
    groups, limit = sized(kinds, context=1200, kv_memory=kv_memory)
    assert_one_sequence_reaches(groups, limit, min(prompt_length, limit))


@each_combination
def test_a_size_in_tokens_limits_the_context(kinds, caplog):
    groups, limit = sized(kinds, kv_memory="2000tokens")
    assert limit == 2000 and "context limit is 2000, not 4096" in caplog.text
    for group in groups:
        assert group.num_blocks >= 8 if group.kind == "state" else group.num_blocks == 125


@each_combination
def test_more_than_the_weights_leave_is_refused(kinds):
    with pytest.raises(OptionError, match="Lower it"):
        sized(kinds, kv_memory="1GiB", left=500 * MIB)


@pytest.mark.parametrize("kinds", KINDS[-2:])
def test_large_states_leave_the_windows_their_share(kinds):
    groups, _ = sized(kinds, kv_memory="512MiB")
    [window] = [group for group in groups if group.window == 512]
    assert window.num_blocks > 5 * window_blocks_held(512, STEP_ROWS)


def test_a_model_without_caches_keeps_its_context():
    assert sized("") == sized("", kv_memory="1MiB") == ([], 4096)


def test_a_context_beyond_the_models_is_refused():
    with pytest.raises(OptionError, match="the model's limit is 4096"):
        sized("full", max_context=4097)


# Each row has the kinds, --kv-memory, and the block counts and context limit that must result.
KNOWN_SIZES = [
    ("full", "8MiB", [167], 2672),
    ("full", "20MiB", [419], 4096),
    ("full", "40MiB", [838], 4096),
    ("full", "1GiB", [21474], 4096),
    ("full", None, [31138], 4096),
    ("full", "500tokens", [32], 512),
    ("full", "2000tokens", [125], 2000),
    ("full", "50000tokens", [3125], 4096),
    ("full window", "8MiB", [27, 27], 432),
    ("full window", "20MiB", [159, 52], 2544),
    ("full window", "40MiB", [423, 83], 4096),
    ("full window", "1GiB", [10739, 2147], 4096),
    ("full window", None, [15573, 3113], 4096),
    ("full window", "500tokens", [32, 32], 512),
    ("full window", "2000tokens", [125, 125], 2000),
    ("full window", "50000tokens", [3125, 3125], 4096),
    ("full state", "8MiB", [87, 2], 1392),
    ("full state", "20MiB", [259, 4], 4096),
    ("full state", "40MiB", [438, 10], 4096),
    ("full state", "1GiB", [10754, 268], 4096),
    ("full state", None, [15578, 389], 4096),
    ("full state", "500tokens", [32, 8], 512),
    ("full state", "2000tokens", [125, 8], 2000),
    ("full state", "50000tokens", [3125, 78], 4096),
    ("window", "500tokens", [32], 512),
    ("window", "2000tokens", [125], 2000),
    ("window", "50000tokens", [3125], 4096),
    ("state", "500tokens", [8], 512),
    ("state", "2000tokens", [8], 2000),
    ("state", "50000tokens", [8], 4096),
    ("window", "8MiB", [33], 528),
    ("window", "20MiB", [83], 4096),
    ("window", "40MiB", [167], 4096),
    ("window", "1GiB", [4294], 4096),
    ("window", None, [6227], 4096),
    ("state", "8MiB", [4], 4096),
    ("state", "20MiB", [10], 4096),
    ("state", "40MiB", [20], 4096),
    ("state", "1GiB", [536], 4096),
    ("state", None, [778], 4096),
]


@pytest.mark.parametrize(("kinds", "kv_memory", "counts", "limit"), KNOWN_SIZES, ids=str)
def test_exact_block_counts_and_context_limits(kinds, kv_memory, counts, limit):
    groups, our_limit = sized(kinds, kv_memory=kv_memory, left=2048 * MIB)
    assert ([group.num_blocks for group in groups], our_limit) == (counts, limit)
