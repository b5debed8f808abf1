"""Images in each vision family on each back end, against transformers."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from family_support import our_name
from PIL import Image
from support import DEVICES, write_rows
from vision_reference import Reference
from vision_support import KINDS, NEWER_KINDS, rows, typed, write_vision_model

from homespun.backends.batch_generation import Feed
from homespun.backends.engine import ExecutionConfig, open_engine
from homespun.backends.image_loader import ImageLoader
from homespun.backends.torch.hf_inspect import locate_tensors
from homespun.data.batching import trained_tokens
from homespun.data.chat import open_chats
from homespun.data.dataset import DatasetOptions
from homespun.data.packing import split_micro_batches
from homespun.data.readers.rows import ReadOptions
from homespun.hardware.devices import find_device
from homespun.loading.sources import open_model
from homespun.loading.towers import with_tower
from homespun.optim.rules import Optimizer
from homespun.settings.schema import Settings

SEQ_LEN = 256
# One of each kind of computation is in the default tier.
QUICK_KINDS = ("qwen3_vl", "gemma4")
ALL_KINDS = [
    kind if kind in QUICK_KINDS else pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS + NEWER_KINDS
]


def examples_of(model, path="data/chats.jsonl"):
    options = DatasetOptions(
        seq_len=SEQ_LEN,
        read_options=ReadOptions.of(Settings()),
        train_on=Settings().train_on,
        stop_ids=model.stops,
        image_grid=model.model_spec.config.image_grid,
    )
    dataset = open_chats([Path(path)], model.tokenizer, options)
    return dataset.examples(range(len(dataset)))


def engine_for(model, device, optimizer=None, train_tower=False, **execution):
    model_spec = replace(model.model_spec, train_tower=train_tower)
    engine = open_engine(find_device(device), model_spec, ExecutionConfig(**execution), optimizer)
    engine.load_tensors(model.tensors())
    return engine


@cache
def expected_loss_and_gradients(kind):
    """By Homespun's names. Each chat goes through transformers alone."""
    model = write_vision_model(kind)
    loss = Reference("base").loss(model)
    loss.backward()
    model_spec = with_tower(open_model("base")).model_spec
    tower_names = {
        location.parameter: name for name, location in locate_tensors(model).items() if name in model_spec.tower
    }
    gradients = {
        tower_names.get(name) or our_name(model_spec.internal(name)): parameter.grad.numpy()
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    return loss.item(), gradients


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_packed_loss_and_gradients_equal_transformers(kind, device):
    """The tower is trained too, where the back end can."""
    write_vision_model(kind)
    loss, gradients = expected_loss_and_gradients(kind)
    model = with_tower(open_model("base"))
    examples = examples_of(model)
    # In Gemma 4, the rounding of its matmuls alone moves transformers' own gradients by 4e-5 of their size.
    tolerance = 2e-4 if kind.startswith("gemma4") else 1e-4
    for recompute, attention in ((0, "fused"), (model.model_spec.config.num_layers, "blockwise")):
        optimizer = Optimizer("adamw", 0, 0.9, 0.95)
        engine = engine_for(model, device, optimizer, "mlx" not in device, recompute=recompute, attention=attention)
        [batch] = split_micro_batches(examples, len(examples), SEQ_LEN, pack=True)
        engine.forward_backward(batch, 1 / trained_tokens(examples))
        assert engine.loss_and_grad_norm()[0] / trained_tokens(examples) == pytest.approx(loss, abs=2e-5)
        for name in engine.model_spec.trained:
            error = np.abs(engine.get_tensor(f"{name}:grad") - gradients[name]).max()
            assert error < tolerance * max(np.abs(gradients[name]).max(), 0.1), name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_generation_gives_the_logits_of_transformers(kind, device):
    """Text comes before the images, in a pass of its own, and single tokens after them."""
    reference_model = write_vision_model(kind)
    row = rows()[0]
    with torch.no_grad():
        expected = reference_model(**Reference("base").inputs(row["messages"], row["images"])).logits[0]
    model = with_tower(open_model("base"))
    example = examples_of(model)[0]
    tokens = example.inputs.tolist()
    generation = engine_for(model, device).start_generation()
    generation.extend(tokens[:3])
    logits = [generation.extend(tokens[3:-3], example.image_refs)]
    logits += [generation.extend([token]) for token in tokens[-3:]]
    np.testing.assert_allclose(logits, expected[len(tokens) - 4 : len(tokens)], atol=1e-4)

    # The same on PyTorch beside neighbours, which have images of their own or are decoding.
    if "mlx" in device:
        return
    sequences = engine_for(model, device).start_batch_generation(slots=3, capacity=SEQ_LEN).sequences
    sequences.extend([Feed(0, tokens[:3]), Feed(1, tokens[:2]), Feed(2, tokens[:1])], scored=[])
    feeds = [Feed(0, tokens[3:-3], (), example.image_refs), Feed(2, tokens[1:2])]
    logits = [sequences.extend([*feeds, Feed(1, tokens[2:-2], (), example.image_refs)], scored=[0, 1, 2])]
    logits += [sequences.extend([Feed(0, tokens[-3:-2]), Feed(1, tokens[-2:-1])], scored=[0, 1])]
    last = len(tokens) - 1
    np.testing.assert_allclose(
        torch.cat(logits).cpu(), expected[[last - 3, last - 2, 1, last - 2, last - 1]], atol=1e-4
    )


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3", "gemma4", "gemma4_unified"])
def test_tokens_and_pixels_equal_the_processors(kind):
    write_vision_model(kind)
    rng = np.random.default_rng(0)
    sizes = [*rng.integers(3, 200, (10, 2)), (2, 190), (190, 2)]
    names = [f"{number}.png" for number in range(len(sizes))]
    for name, size in zip(names, sizes, strict=True):
        Image.fromarray(rng.integers(0, 256, (*size, 3), dtype=np.uint8)).save(f"data/{name}")
    messages = typed("wool.", None, "\nWhat?")
    path = write_rows("data/many.jsonl", [{"messages": messages, "images": [name]} for name in names])

    model = with_tower(open_model("base"))
    loader = ImageLoader(model.model_spec.config)
    reference = Reference("base")
    for name, example in zip(names, examples_of(model, path), strict=True):
        expected = reference.inputs(messages, [name])
        assert example.inputs.tolist() == expected["input_ids"][0, :-2].tolist()  # less the stop token and a line end
        pixel_values = expected["pixel_values"]
        if "image_position_ids" in expected:
            pixel_values = pixel_values[expected["image_position_ids"][..., 0] >= 0]  # less the padding
        np.testing.assert_array_equal(loader.load(example.image_refs[0]), pixel_values)
