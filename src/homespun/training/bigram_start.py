"""A preset's first weights under `init: bigram`, from the run's training data."""

from collections.abc import Iterator

import numpy as np

from homespun.data.batching import IGNORE_INDEX
from homespun.data.dataset import Dataset
from homespun.model.bigram_init import count_bigrams, embedding_and_head
from homespun.model.spec import RESIDUAL_WEIGHTS, ModelSpec
from homespun.storage.safetensors_io import Array

ROWS_AT_ONCE = 64


def bigram_tensors(model_spec: ModelSpec, train: Dataset, seed: int) -> Iterator[tuple[str, Array]]:
    """The tensors that do not start at random. The layers add nothing yet, so the model is the fitted bigram model."""
    config = model_spec.config
    counts = count_bigrams(_trained_pairs(train, seed), config.vocab_size)
    embedding, head = embedding_and_head(counts, config.vocab_size, config.width, seed)
    del counts
    for name, spec in model_spec.tensors.items():
        if spec.role == "embedding":
            yield name, embedding
        elif spec.role == "head":
            yield name, head
        elif name.endswith(RESIDUAL_WEIGHTS):
            yield name, np.zeros(spec.dims, np.float32)


def _trained_pairs(train: Dataset, seed: int) -> Iterator[tuple[Array, Array]]:
    """Inputs and their targets. They come in the order of training, so the first are a fair sample of the data."""
    rows = min(ROWS_AT_ONCE, len(train))
    for step in range(1, train.steps_for_epochs(1, rows) + 1):
        examples = train.step(step, rows, seed)
        inputs = np.concatenate([example.inputs for example in examples])
        targets = np.concatenate([example.targets for example in examples])
        is_trained = targets != IGNORE_INDEX
        yield inputs[is_trained], targets[is_trained]
