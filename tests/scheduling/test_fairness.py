"""Nobody waits long behind somebody else's work. Waits are counted in steps, never in time."""

import itertools

import pytest

from support.simulation import Simulation, each_of, full

_UNUSED_TOKENS = itertools.count(10)


def prompt(length):
    """It shares no prefix with any other."""
    return [next(_UNUSED_TOKENS)] * length


def has_begun(sequence):
    return len(sequence.tokens) > sequence.prompt_length


def steps_until(simulation, condition, each_step=lambda: None):
    for steps in range(3000):
        if condition():
            return steps
        each_step()
        simulation.step()
    pytest.fail("it starved")


def wait_of_a_short_request(simulation, **options):
    short = simulation.add(prompt(16), 4, **options)
    return steps_until(simulation, lambda: has_begun(short))


@each_of("full", "full+window", "full+state")
def test_a_short_prompt_overtakes_a_long_one(groups):
    simulation = Simulation(groups)
    long = simulation.add(prompt(3000))
    for _ in range(2):
        simulation.step()
        assert wait_of_a_short_request(simulation) <= 2
    assert not has_begun(long)
    simulation.finish()
    assert simulation.computed == 3000 + 2 * (16 + 3)


def test_endless_short_prompts_do_not_starve_a_long_one():
    simulation = Simulation()
    long = simulation.add(prompt(3000))

    def flood():
        while len(simulation.scheduler.waiting) < 10:
            simulation.add(prompt(100))

    # It needs 12 steps of its own, and gets one in five.
    assert steps_until(simulation, lambda: has_begun(long), flood) <= 5 * 12 + 1


@pytest.mark.parametrize("blocks", [4000, 300])
def test_requests_with_many_choices_leave_room_for_another(blocks):
    simulation = Simulation([full(blocks)])
    for request in ("first", "second"):
        tokens = prompt(20)
        for _ in range(128):
            simulation.add(tokens, 100, request=request)
    for _ in range(4):
        for _ in range(12):
            simulation.step()
        assert wait_of_a_short_request(simulation) <= 2


def test_a_request_of_many_prompts_has_one_turn_and_one_place_in_the_queue():
    simulation = Simulation()
    for _ in range(2000):
        simulation.add(prompt(8), 20, request="many")
    assert len(simulation.scheduler.turns.queue) == 1
    for _ in range(3):
        assert wait_of_a_short_request(simulation) <= 2
        for _ in range(10):
            simulation.step()


def test_a_prompt_that_does_not_fit_lets_smaller_ones_pass():
    simulation = Simulation([full(100)])
    simulation.add(prompt(200), 300)
    simulation.step()
    large = simulation.add(prompt(1500))
    for _ in range(5):
        assert wait_of_a_short_request(simulation) == 1
    assert not large.is_running


def test_smaller_prompts_pass_one_that_does_not_fit_only_for_a_bounded_time():
    simulation = Simulation([full(100)])
    simulation.add(prompt(200), 50)
    simulation.step()
    large = simulation.add(prompt(1500))
    # It waits for the earlier answer, and then for the last of those that passed it.
    steps = steps_until(
        simulation, lambda: large.is_running, lambda: simulation.add(prompt(16), 20)
    )
    assert steps <= 50 + 20 + 1


def test_a_lower_priority_number_goes_first_whatever_its_length():
    simulation = Simulation()
    sequences = [
        simulation.add(prompt(length), priority=priority)
        for length, priority in [(300, 1), (600, 0), (900, -1)]
    ]
    for count in (1, 2, 3):
        steps_until(simulation, lambda count=count: has_begun(sequences[-count]))
        assert sum(map(has_begun, sequences)) == count


@pytest.mark.parametrize(("priority", "takes_over"), [(-1, True), (0, False), (1, False)])
def test_only_an_earlier_priority_takes_the_memory_of_a_running_answer(priority, takes_over):
    simulation = Simulation([full(40)])
    running = simulation.add(prompt(400), 100)
    steps_until(simulation, lambda: has_begun(running))
    arriving = simulation.add(prompt(400), priority=priority)
    steps_until(simulation, lambda: has_begun(arriving))
    assert (running in simulation.limits) == takes_over
    assert simulation.scheduler.num_preemptions == takes_over
    simulation.finish()


def test_a_prompt_that_has_waited_still_takes_the_memory_of_a_later_priority():
    simulation = Simulation([full(100)])
    simulation.add(prompt(200), 100)
    simulation.add(prompt(250), 1000, priority=5)
    for _ in range(10):
        simulation.step()
    large = simulation.add(prompt(1400))
    assert steps_until(simulation, lambda: large.is_running) <= 100 + 2


def test_the_second_prompt_of_a_request_takes_the_memory_of_a_later_priority():
    simulation = Simulation([full(100)])
    background = simulation.add(prompt(700), 800, priority=5)
    steps_until(simulation, lambda: has_begun(background))
    _, second = (simulation.add(prompt(500), 200, request="one") for _ in range(2))
    assert steps_until(simulation, lambda: second.is_running) <= 30


def test_an_older_request_that_waits_for_memory_does_not_stop_the_ageing_of_others():
    simulation = Simulation([full(400)])
    for _ in range(3):
        last = simulation.add(prompt(3300), 400, request="older")
    steps_until(simulation, lambda: any(map(has_begun, simulation.scheduler.running)))
    long = simulation.add(prompt(600))

    def flood():
        while len(simulation.scheduler.waiting) < 10:
            simulation.add(prompt(20))

    for _ in range(3):
        done = long.num_computed_tokens
        assert (
            steps_until(simulation, lambda done=done: long.num_computed_tokens > done, flood) <= 6
        )
    assert not last.is_running
