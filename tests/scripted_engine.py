"""An engine that writes what a test tells it to."""

from types import SimpleNamespace

from homespun.backends.engine import ExecutionConfig
from homespun.backends.sampling import Sampled
from homespun.model.config import read_model_config
from homespun.model.spec import ModelSpec

SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 300}


def scripted_engine(tokens):
    """It answers one prompt with these tokens."""
    script = iter(tokens)
    generation = SimpleNamespace(
        step=lambda feeds: [[Sampled(next(script), -1.0) for _ in feed.draws] for feed in feeds],
        release=lambda slot: None,
    )
    return SimpleNamespace(
        model_spec=ModelSpec(read_model_config({"model_type": "llama"} | SHAPE)),
        execution=ExecutionConfig(),
        start_batch_generation=lambda slots, capacity: generation,
    )
