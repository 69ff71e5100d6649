"""Generated programs do under `tensorhop run` what they do on plain Python, and use little more.

They vary the start method, the transport, pickling hooks, limits, the reader's pace and signals.
"""

import json

import pytest
from support.command import RUN

from install.programs.generated import CHOICES, plan_of

SEEDS = range(14)
# tensorhop's own code, and the messages of 4 MiB that may wait. All of them would be 80 MiB.
MORE_MIB, MORE_DESCRIPTORS = 48, 8


@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_does_the_same(programs, seed):
    (plain_use, *plain), (our_use, *ours) = (
        programs.run("generated.py", seed, launcher=launcher).splitlines() for launcher in ((), RUN)
    )
    assert ours == plain and len(plain) == 4, plan_of(seed)
    plain_use, our_use = json.loads(plain_use), json.loads(our_use)
    assert our_use["MiB"] <= plain_use["MiB"] + MORE_MIB, plan_of(seed)
    assert our_use["descriptors"] <= plain_use["descriptors"] + MORE_DESCRIPTORS, plan_of(seed)


def test_every_choice_occurs():
    for name, ways in CHOICES.items():
        assert {plan_of(seed)[name] for seed in SEEDS} == set(ways)
