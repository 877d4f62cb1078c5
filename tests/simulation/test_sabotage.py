"""The seeds can find faults: with any one of these safety rules switched off, one of them fails."""

import json

import pytest

from tests.simulation.command import simulate
from tests.simulation.sabotage import CATCHES, SABOTAGES, failures_in


@pytest.mark.parametrize("rule", SABOTAGES)
def test_a_seed_fails_without_the_rule(rule):
    seeds = json.loads(CATCHES.read_text()).get(rule, ())
    is_caught = any(failures_in(simulate("--sabotage", rule, "--seed", seed, "--brief")) for seed in seeds)
    assert is_caught, f"a change has moved the schedules; run `make simulate ARGS='--find-catches {rule}'`"
