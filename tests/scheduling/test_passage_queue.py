"""The turns that an encoder's requests take."""

from hypothesis import given
from hypothesis import strategies as st

from firstword.scheduling.passages import PassageQueue
from firstword.step import Passage


def passages(lengths):
    return [Passage([0] * length) for length in lengths]


@given(st.lists(st.lists(st.integers(1, 90), min_size=1, max_size=30), max_size=8))
def test_every_text_runs_once_in_a_step_that_fits(requests):
    queue, steps = PassageQueue(step_rows=64), []
    for number, lengths in enumerate(requests):
        queue.add(number, passages(lengths))
        steps.append(queue.take_step(longest=70))
    while len(queue):
        steps.append(queue.take_step(longest=90))
    for step in steps:
        assert len(step) == 1 or sum(requests[n][index] for n, index in step) <= 64
        assert len(step) <= 16
    every = [(n, index) for n, lengths in enumerate(requests) for index in range(len(lengths))]
    assert sorted(text for step in steps for text in step) == every


def test_a_stream_of_queries_does_not_stop_a_bulk_job():
    queue, bulk_steps = PassageQueue(step_rows=256), 0
    queue.add("bulk", passages([200] * 100))
    for number in range(210):
        queue.add(number, passages([10]))
        bulk_steps += any(request == "bulk" for request, _ in queue.take_step(longest=256))
    assert bulk_steps >= 10


def test_a_bulk_job_passes_a_long_text_only_for_its_share():
    queue = PassageQueue(step_rows=256)
    queue.add("long", passages([600]))
    assert queue.take_step(longest=1000) == [("long", 0)]
    queue.add("bulk", passages([100] * 100))
    assert sum(len(queue.take_step(512, passing_rows=600)) for _ in range(40)) == 6
    queue.add("query", passages([10]))
    assert queue.take_step(512, passing_rows=600) == [("query", 0)]
