"""Update rules and schedules, written once for every back end."""
