"""Which objective a run gets, and with which defaults."""

import pytest

from homespun.data.kinds import CHAT
from homespun.errors import InputError
from homespun.settings.schema import Settings
from homespun.training.objective_choice import choose


@pytest.mark.parametrize(
    ("given", "unused"),
    [
        ({"beta": 0.2}, "beta"),
        ({"group_size": 4}, "group_size"),
        ({"max_new_tokens": 4}, "max_new_tokens"),
        ({"temperature": 0.5}, "temperature"),
        ({"objective": "sft", "reward": "exact"}, "reward"),
        ({"reward": "exact", "teacher": "base"}, "teacher"),
    ],
)
def test_an_objective_refuses_the_others_settings(given, unused):
    with pytest.raises(InputError, match=f"{unused} would have no effect: objective is"):
        choose(Settings(**given), CHAT)
