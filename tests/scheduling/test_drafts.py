"""Wrong draft tokens leave no trace in any kind of cache."""

import random

import pytest

from firstword.scheduling.cost import CostModel, StepSize
from support.simulation import Simulation, each_combination


@each_combination
@pytest.mark.parametrize(("step_rows", "stages"), [(256, 1), (12, 1), (256, 3)])
def test_every_step_sees_only_accepted_tokens(groups, step_rows, stages):
    rng, simulation = random.Random(0), Simulation(groups, step_rows, stages)
    simulation.drafting = rng
    for _ in range(14):
        prompt = [1] * rng.choice([0, 32, 70]) + [rng.randrange(3)] * rng.randint(1, 20)
        simulation.add(prompt, new=rng.randint(30, 120))
        for _ in range(rng.randrange(5)):
            if simulation.limits:
                simulation.step()
    simulation.finish()
    assert all(cache.pool.num_used == 0 for cache in simulation.scheduler.caches)


def test_a_first_draft_token_looks_cheap_to_a_lone_sequence():
    cost, decode = CostModel(), StepSize().plus(16, 1, 1)
    cost.observe(StepSize().plus(0, 16, 1), 0.1)
    for position in range(16, 20):
        cost.observe(StepSize().plus(position, 1, 1), 0.028)
    assert cost.predict_s(StepSize().plus(16, 2, 2)) < 1.25 * cost.predict_s(decode)
