"""Batched generation on MLX: whatever its neighbours do, a sequence gets the logits of a full forward pass.

On `mlx:cpu` the GPU's branches are forced, which checks our side of them. The `metal` tests check Metal's kernels.
"""

from functools import cache, partial

import numpy as np
import pytest
import test_attention
import test_vision_families
import torch
from family_support import FULL, MODELS, SLIDING, tensors_of, tiny_model
from support import engine_for, mlx_peak_growth, reference_model
from test_mlx_families import ALL_PATHS, FAMILIES, PUBLISHED_DELTA_HEADS, tiny
from test_mlx_fast_paths import DEVICES, as_on_a_gpu, chats, engine_of, loss_and_gradients  # noqa: F401 (a fixture)
from test_mlx_offload import count_reads, engines, everything, several_slabs  # noqa: F401 (fixtures)
from vision_support import write_vision_model

from homespun.backends.batch_generation import Feed
from homespun.backends.sampling import Draw, LogitFilters
from homespun.hardware.devices import import_mlx
from homespun.loading.sources import open_model
from homespun.loading.towers import with_tower
from homespun.model.spec import EMBEDDING
from homespun.optim.rules import Rates

pytestmark = pytest.mark.mlx

TEXTS = np.random.default_rng(0).integers(0, 297, (6, 80)).tolist()
SLOTS = 5
CAPACITY = 70
# In each step, how many tokens some slots gain. The windows are 12 tokens, and LongRoPE's short context is 64.
SCHEDULE = [
    {2: 62, 0: 9, 1: 1},
    {0: 1, 1: 1, 2: 1, 3: 5},
    ("copy", 2, 4),
    {4: 1, 3: 20, 2: 1, 1: 1, 0: 1},  # a prompt among slots that decode
    {0: 1, 1: 1, 2: 1, 3: 1, 4: 1},
    {0: 1, 1: 1, 2: 1, 3: 1, 4: 1},
    ("release", 2),
    {0: 1, 3: 1, 4: 1},
    {0: 1, 1: 4, 2: 3, 3: 3},
    ("release", 4),
    ("copy", 3, 4),
    {1: 1, 2: 1, 4: 1},
    {3: 1},
    {0: 1, 1: 1, 2: 1, 3: 1, 4: 1},
]


def slow_but(quick, names):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def follow_schedule(engine):
    """Each sequence as it stood after each of its feeds, and the logits of its next token."""
    generation = engine.start_batch_generation(SLOTS, CAPACITY)
    held = {slot: [] for slot in range(SLOTS)}
    sequences, logits = [], []
    for step in SCHEDULE:
        match step:
            case ("copy", source, target):
                generation.copy(source, target)
                held[target] = held[source]
            case ("release", slot):
                generation.release(slot)
                held[slot] = []
            case _:
                feeds = [Feed(slot, TEXTS[slot][len(held[slot]) :][:count]) for slot, count in step.items()]
                held |= {feed.slot: held[feed.slot] + feed.tokens for feed in feeds}
                sequences += [tuple(held[slot]) for slot in step]
                logits.append(np.array(generation.next_logits(feeds, list(step))))
    return sequences, np.concatenate(logits)


def full_pass(model, sequences):
    with torch.no_grad():
        return np.stack([model(torch.tensor([tokens]), use_cache=False).logits[0, -1] for tokens in sequences])


@cache
def full_pass_of_family(name, sequences):
    return full_pass(tiny_model(name), sequences)


def each_at_once(engine, sequences):
    return np.stack([engine.start_generation().extend(list(tokens)) for tokens in sequences])


@pytest.fixture(autouse=True)
def small_first_cache(monkeypatch):
    monkeypatch.setattr("homespun.backends.batch_generation.MIN_CACHE_TOKENS", 4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", slow_but(FAMILIES, MODELS))
def test_every_family_equals_transformers(name, device):
    for execution in ({}, {"attention": "blockwise", "attention_block": 16, "disabled": ALL_PATHS}):
        engine = engine_of(tiny(name), device, optimizer=None, **execution)
        engine.load_tensors(item for item in tensors_of(tiny_model(name)).items() if item[0] in engine.frozen)
        sequences, logits = follow_schedule(engine)
        np.testing.assert_allclose(logits, full_pass_of_family(name, tuple(sequences)), atol=3e-4)


@pytest.mark.metal
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", ["qwen3.5", "gemma3"])
def test_heads_that_metal_has_kernels_for_equal_the_twins(name, precision):
    model_spec = tiny(name, "qlora", head_dim=64, **PUBLISHED_DELTA_HEADS if name == "qwen3.5" else {})
    _, expected = follow_schedule(engine_of(model_spec, "mlx", disabled=ALL_PATHS))
    _, logits = follow_schedule(engine_of(model_spec, "mlx", precision=precision))
    errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.2}[precision]


LIBRARY_MODELS = {
    "cohere2": {"sliding_window": 12, "layer_types": [SLIDING, FULL]},
    "mamba": {"time_step_rank": 8},
    "granite": {"logits_scaling": 4.0},
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", slow_but(["cohere2"], LIBRARY_MODELS))
def test_the_models_of_mlx_lm_equal_transformers(family, device):
    model = reference_model(family, **LIBRARY_MODELS[family])
    if family == "cohere2":  # mlx-lm reads the layers' types from this key, which transformers drops
        model.config.sliding_window_pattern = 2
    engine = engine_for(model, device)
    sequences, logits = follow_schedule(engine)
    np.testing.assert_allclose(logits, full_pass(model, sequences), atol=3e-4)
    assert engine.model._decodes_batches


@pytest.mark.parametrize("fault", ["no batch cache", "no mask"])
def test_a_model_of_mlx_lm_that_cannot_batch_goes_a_sequence_at_a_time(fault, monkeypatch):
    import_mlx()
    if fault == "no mask":
        monkeypatch.setattr("mlx_lm.models.cache.BatchKVCache.make_mask", lambda *arguments, **options: None)
    else:
        monkeypatch.delattr("mlx_lm.models.cache.KVCache.merge")
    model = reference_model("granite")
    sequences, logits = follow_schedule(engine_for(model, "mlx:cpu"))
    np.testing.assert_allclose(logits, full_pass(model, sequences), atol=3e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", slow_but(["sinks"], ["sinks", "prefix", "relative"]))
def test_attention_patterns_equal_a_dense_reference(name, device):
    model, _, expected = test_attention.dense_reference(name)
    engine = test_attention.engine_with(model, test_attention.pattern_named(name), device)
    tokens = test_attention.examples_of(test_attention.LENGTHS)[0].inputs.tolist()
    generation = engine.start_batch_generation(3, 40)
    generation.step([Feed(0, tokens[:13]), Feed(2, tokens[:25])])
    generation.copy(0, 1)
    feeds = [Feed(0, tokens[13:14]), Feed(1, tokens[13:30]), Feed(2, tokens[25:26])]
    np.testing.assert_allclose(generation.next_logits(feeds, [0, 1, 2]), expected[[13, 29, 25]], atol=2e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", slow_but(["qwen3_vl"], ["qwen3_vl", "gemma4"]))
def test_images_and_text_share_a_step(kind, device):
    write_vision_model(kind)
    model = with_tower(open_model("base"))
    example = test_vision_families.examples_of(model)[0]
    prompt, images = example.inputs.tolist(), example.image_refs
    placeholder = model.model_spec.config.image_grid.token_id  # which a model may well generate
    engine = test_vision_families.engine_for(model, device)
    with_images, text = engine.start_generation(), engine.start_generation()
    text.extend([5, 6, 7])
    expected = [
        with_images.extend(prompt, images),
        text.extend([placeholder]),
        with_images.extend([8]),
        text.extend([8]),
    ]

    generation = engine.start_batch_generation(3, 256)
    generation.step([Feed(0, [5, 6, 7]), Feed(1, prompt[:3])])
    first = generation.next_logits([Feed(0, [placeholder]), Feed(1, prompt[3:], image_refs=images)], [1, 0])
    generation.copy(1, 2)
    second = generation.next_logits([Feed(0, [8]), Feed(2, [8])], [2, 0])
    np.testing.assert_allclose(np.concatenate([first, second]), expected, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", slow_but(["phi4-longrope"], ["qwen3.5-moe", "gemma4-small", "phi4-longrope"]))
def test_a_streamed_quantized_base_is_read_once_for_all_the_feeds(name, device, engines, monkeypatch):  # noqa: F811
    model_spec = tiny(name, "qlora", **{"hidden_size_per_layer_input": 64} if name == "gemma4-small" else {})
    resident, streamed = engines(model_spec, device, offload=everything(model_spec))
    sequences, logits = follow_schedule(streamed)
    np.testing.assert_allclose(logits[-SLOTS:], each_at_once(resident, sequences[-SLOTS:]), atol=3e-4)

    reads = count_reads(monkeypatch)
    generation = streamed.start_batch_generation(SLOTS, CAPACITY)
    generation.next_logits([Feed(0, [1, 2])], [0])
    for_one = len(reads)
    generation.next_logits([Feed(0, [3]), Feed(1, [4, 5]), Feed(2, [6])], [0, 1, 2])
    assert 0 < len(reads) - for_one <= for_one


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["full", "qlora"])
def test_an_open_generation_follows_the_optimizers_steps(method, device):
    engine = engine_of(tiny("phi3", method), device)
    generation = engine.start_batch_generation(2, CAPACITY)
    before = np.array(generation.next_logits([Feed(0, TEXTS[0][:5])], [0]))
    loss_and_gradients(engine, chats((9, 9)))
    engine.optimizer_step(Rates(0.01, 1.0, 1))
    after = np.array(generation.next_logits([Feed(1, TEXTS[0][:5])], [1]))
    np.testing.assert_allclose(after, each_at_once(engine, [TEXTS[0][:5]]), atol=1e-5)
    assert np.abs(after - before).max() > 0.01


@pytest.mark.parametrize("device", DEVICES)
def test_each_feed_gets_its_own_draws(device):
    engine = engine_of(tiny("phi3"), device)
    greedy = Draw(LogitFilters(temperature=0), np.zeros(300, bool), uniform=0.5)
    feeds = [Feed(2, TEXTS[0][:7], [greedy]), Feed(1, TEXTS[1][:4]), Feed(0, TEXTS[2][:3], [greedy, greedy])]
    first, _, last = each_at_once(engine, [feed.tokens for feed in feeds]).argmax(1)
    generation = engine.start_batch_generation(3, capacity=7)
    assert [[sampled.token for sampled in own] for own in generation.step(feeds)] == [[first], [], [last, last]]
    assert first != last
    with pytest.raises(ValueError, match="room for only 7 tokens"):
        generation.step([Feed(2, [1])])


@pytest.mark.parametrize("device", DEVICES)
def test_a_sequence_that_overflowed_leaves_nothing_to_the_next(device):
    engine = engine_of(tiny("smollm3", tie_word_embeddings=False), device, optimizer=None)
    table = engine.get_tensor(f"{EMBEDDING}.weight").copy()
    table[0] = np.nan
    engine.load_tensors([(f"{EMBEDDING}.weight", table)])
    generation = engine.start_batch_generation(2, CAPACITY)
    generation.step([Feed(0, [0] * 9), Feed(1, [1] * 9)])
    generation.release(0)
    generation.step([Feed(0, [2, 3])])
    logits = generation.next_logits([Feed(0, [4]), Feed(1, [4])], [0, 1])
    np.testing.assert_allclose(logits, each_at_once(engine, [[2, 3, 4], [1] * 9 + [4]]), atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_the_cache_is_bounded_written_in_place_and_freed(device):
    engine = engine_of(tiny("gemma3", head_dim=256), device, optimizer=None)
    slots, capacity, window = 12, 100, 12
    bytes_per_token = 2 * 2 * 256 * 4  # keys and values, of two heads
    generation = engine.start_batch_generation(slots, capacity)
    generation.step([Feed(0, TEXTS[0])])

    def share_prompt(targets):
        for slot in targets:
            generation.copy(0, slot)
        generation.step([Feed(slot, [5]) for slot in targets])

    share_prompt(range(1, slots))
    arrays = generation.cache.arrays
    assert sum(array.nbytes for array in arrays()) == slots * (capacity + window) * bytes_per_token
    largest = max(array.nbytes for array in arrays())
    assert mlx_peak_growth(partial(generation.step, [Feed(slot, [5]) for slot in range(slots)])) < largest / 2
    generation.release(1)
    assert mlx_peak_growth(partial(share_prompt, [1])) < largest / 2
    for slot in range(slots):
        generation.release(slot)
    assert arrays() == []


def test_kernels_do_not_multiply_with_the_sequences():
    from mlx_counting import count_step, smollm2

    counts = count_step(smollm2("lora", layers=2), lengths=(8,))
    assert counts.batched_token == counts.token
