"""From facts about a model and a machine to a plan."""
