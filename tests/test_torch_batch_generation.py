"""Many sequences at once on PyTorch. Each must get the logits of a whole forward pass over it alone."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from chat_support import write_model
from counting import Counter, as_cuda
from family_support import MODELS, WINDOW, tensors_of, tiny_config, tiny_model
from test_torch_families import ADAMW, VARIED, adapted, chats, engine_for, spec_of
from test_torch_offload import engine_for as offloaded_engine
from test_torch_offload import everything

from homespun.backends import fast_paths
from homespun.backends.batch_generation import Feed
from homespun.backends.engine import ExecutionConfig, open_engine
from homespun.backends.torch.kernels import cpu, cpu_decode, plain, sdpa
from homespun.backends.torch.loss import full_logits
from homespun.data.batching import IGNORE_INDEX, Batch, Example
from homespun.hardware.devices import find_device
from homespun.hardware.known_devices import known_device
from homespun.inference.loading import load_engine
from homespun.loading.sources import open_model
from homespun.model.config import read_model_config, trust_and_apply_pattern
from homespun.model.spec import ModelSpec
from homespun.optim.rules import Rates

EOS = 7
# Each step has the number of tokens for some slots, or is a copy or a release. Prompts arrive in chunks beside
# decoding, windows wrap, slots are used again, and two sequences pass LongRoPE's short context of 64 tokens.
SCRIPT = [
    {1: 30, 0: 5},
    {0: 1, 1: 3, 2: 1},
    {2: 1, 1: 29, 0: 1},
    ("copy", 1, 4),
    {4: 1, 0: 1, 1: 1, 2: 1},
    {0: 1, 1: 1, 2: 1, 4: 1},
    ("release", 0),
    {1: 1, 4: 1, 0: 4, 2: 14},
    ("copy", 2, 3),
    {0: 1, 1: 1, 2: 1, 3: 1, 4: 1},
    {3: 1},
    {0: 2, 3: 1, 1: 1},
]


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    monkeypatch.setattr("homespun.backends.batch_generation.MIN_CACHE_TOKENS", 4)  # so that they have to grow
    yield
    fast_paths.set_disabled(())


def follow_script(engine, expected_logits, atol=2e-4):
    """`expected_logits` takes a sequence and the length of its first feed."""
    sequences = engine.start_batch_generation(slots=5, capacity=70).sequences
    random = np.random.default_rng(0)
    held = {}
    for step in SCRIPT:
        if isinstance(step, tuple):
            action, source, *target = step
            getattr(sequences, action)(source, *target)
            held |= dict.fromkeys(target, held[source]) or {source: None}
            continue
        feeds = [Feed(slot, random.integers(0, 20, count).tolist()) for slot, count in step.items()]
        scored = list(step)[-3:]
        logits = sequences.extend(feeds, scored)
        for slot, tokens, *_ in feeds:
            earlier, first_feed = held.get(slot) or ([], len(tokens))
            held[slot] = earlier + tokens, first_feed
        expected = np.stack([expected_logits(*held[slot]) for slot in scored])
        np.testing.assert_allclose(logits.cpu(), expected, atol=atol, err_msg=str(step))
    return sequences


def in_transformers(model):
    return torch.no_grad()(lambda tokens, _: model(torch.tensor([tokens]), use_cache=False).logits[0, -1])


def as_in_training(engine):
    @torch.no_grad()
    def logits(tokens, first_feed):
        inputs = np.array(tokens)
        targets = np.where(np.arange(len(tokens)) < first_feed - 1, IGNORE_INDEX, inputs)  # where a prefix must end
        output = engine.model.forward(
            Batch.of([Example(inputs, targets)]), torch.tensor([len(tokens) - 1]), engine.execution
        )
        return full_logits(output.hidden, engine.model.head())[0]

    return logits


@pytest.mark.parametrize(
    "name", [name if name in (*VARIED, "gemma2") else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
def test_every_family_agrees_with_transformers(name):
    follow_script(engine_for(spec_of(name), tensors_of(tiny_model(name))), in_transformers(tiny_model(name)))


@pytest.mark.parametrize("name", ["gemma2", "gemma4-small"])
def test_plain_operators_agree_with_transformers(name):
    engine = engine_for(spec_of(name), tensors_of(tiny_model(name)))
    fast_paths.set_disabled(["cpu_kernels"])
    follow_script(engine, in_transformers(tiny_model(name)))


def test_chunks_of_prompts_continue_in_one_call_of_flash_attention(monkeypatch):
    """The stand-in does what FlashAttention documents: query i sees key j if j <= i + keys - queries."""
    calls = []

    def varlen_attn(q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, *, window_size):
        queries, keys = cu_seq_q.diff().tolist(), cu_seq_k.diff().tolist()
        assert (max_q, max_k, window_size[1]) == (max(queries), max(keys), 0)
        calls.append(queries)
        window = window_size[0] + 1 or None
        parts = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
        return torch.cat([sdpa.cached_attention(*qkv, window) for qkv in parts])

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", varlen_attn)
    monkeypatch.setattr(sdpa, "has_flash", lambda q: True)
    model = tiny_model("gemma4-small")
    follow_script(engine_for(spec_of("gemma4-small"), tensors_of(model)), in_transformers(model))
    assert [4, 14] in calls


@pytest.mark.parametrize(("mask", "score"), [("prefix", "alibi"), ("documents", None)])
def test_a_pattern_is_that_of_training(mask, score):
    settings = SimpleNamespace(attention_mask=mask, attention_score=score, attention_code=None)
    spec = ModelSpec(read_model_config(trust_and_apply_pattern(tiny_config("gemma2").to_dict(), settings, EOS)))
    engine = engine_for(spec, tensors_of(tiny_model("gemma2")), attention_block=16)
    follow_script(engine, as_in_training(engine))


@pytest.mark.parametrize(("precision", "atol"), [("float32", 2e-4), ("bfloat16", 0.3)])
def test_qlora_generates_as_it_trains_but_without_dropout(precision, atol):
    spec, tensors, _ = adapted("lfm3", quantized=True, dropout=0.5)
    engine = engine_for(spec, tensors, precision=precision)
    follow_script(engine, as_in_training(engine), atol)


def test_open_slots_get_the_weights_of_the_latest_step(monkeypatch):
    monkeypatch.setattr(cpu_decode, "adapts", lambda adapter: False)  # as a GPU does, it then keeps the adapters joined
    spec, tensors, _ = adapted("gemma2")
    engine = engine_for(spec, tensors)
    sequences = engine.start_batch_generation(slots=2, capacity=8).sequences
    before = sequences.extend([Feed(0, [1, 2, 3])], [0])[0]
    engine.forward_backward(Batch.of(chats((9,))), 1.0)
    engine.optimizer_step(Rates(0.05, 1.0, 1))
    after = sequences.extend([Feed(1, [1, 2, 3])], [1])[0]
    assert (after - before).abs().max() > 0.01
    np.testing.assert_allclose(after, as_in_training(engine)([1, 2, 3], 3), atol=2e-4)


def test_a_streamed_model_generates_the_same():
    spec, tensors = spec_of("gemma4-small"), tensors_of(tiny_model("gemma4-small"))
    follow_script(offloaded_engine(spec, tensors, everything(spec)), in_transformers(tiny_model("gemma4-small")))


def test_caches_stay_within_their_window_and_capacity_and_are_freed():
    engine = engine_for(spec_of("gemma2"), tensors_of(tiny_model("gemma2")))
    generation = engine.start_batch_generation(slots=3, capacity=40)

    def sizes():
        return [(len(cache.keys), cache.keys.shape[2]) for cache in generation.sequences.caches.values()]

    assert generation.step([Feed(0, [1] * 7)]) == [[]]
    assert sizes() == [(1, 8), (1, 8)]
    generation.step([Feed(2, [1] * 40)])
    assert sizes() == [(3, WINDOW), (3, 40)]
    with pytest.raises(ValueError, match="capacity of 40"):
        generation.step([Feed(2, [1])])
    generation.release(0)
    generation.release(2)
    assert sizes() == [(0, 0), (0, 0)]


@pytest.mark.parametrize("disabled", [(), ("triton_decode_attention",)])
@pytest.mark.parametrize("name", ["gemma2", "qwen3.5-moe", "lfm3"])
def test_on_an_nvidia_card_more_sequences_take_no_more_operators_and_no_reads(name, disabled):
    spec, tensors, _ = adapted(name, quantized=True)
    card = replace(known_device("rtx4090"), name="meta", disabled=frozenset(disabled))
    with as_cuda(), Counter() as counter:
        engine = open_engine(card, spec, ExecutionConfig("bfloat16"), ADAMW)
        engine.load_tensors((key, tensors[key]) for key in spec.tensors)
        sequences = engine.start_batch_generation(slots=8, capacity=16).sequences
        with counter.phase() as prompts:
            sequences.extend([Feed(slot, [0] * (2 + slot)) for slot in range(8)], [])
        steps = []
        for count in (2, 8):
            with counter.phase() as step:
                sequences.extend([Feed(slot, [0]) for slot in range(count)], range(count))
            steps.append(step)
    assert prompts.host_reads == steps[1].host_reads == 0
    assert steps[0].operators == steps[1].operators
    assert steps[1].calls["triton_decode_attention"] == (0 if disabled else len(spec.config.attentions))


@pytest.mark.cuda
@pytest.mark.parametrize("name", [*VARIED, "gemma2"])
def test_an_nvidia_card_agrees_with_transformers(name):
    engine = open_engine(find_device("cuda:0"), spec_of(name), ExecutionConfig(), None)
    engine.load_tensors((key, tensors_of(tiny_model(name))[key]) for key in spec_of(name).tensors)
    follow_script(engine, in_transformers(tiny_model(name)), atol=2e-3)


LIBRARY_SIZES = {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("model_type", "changes", "batches"),
    [
        ("gpt2", {}, True),
        ("starcoder2", {"sliding_window": WINDOW, "num_key_value_heads": 1, "intermediate_size": 64}, True),
        ("gpt_neox", {"intermediate_size": 64} | DYNAMIC_ROPE, False),
        ("bloom", {}, False),
    ],
)
def test_a_librarys_model_decodes_in_batches_where_that_is_safe(model_type, changes, batches):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, initializer_range=0.2, **LIBRARY_SIZES, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    write_model()  # for its tokenizer
    model.save_pretrained("library")
    for file in Path("base").glob("tokenizer*"):
        shutil.copy(file, "library")
    engine = load_engine(open_model("library"), "cpu", "float32")
    follow_script(engine, in_transformers(model))
    assert engine.model.decodes_in_batches is batches


# The kernels for CPUs.

needs_kernels = pytest.mark.skipif(cpu.library(cpu_decode.SOURCE) is None, reason="needs a C++ compiler")


@needs_kernels
@pytest.mark.parametrize("rank", [0, 12])
@pytest.mark.parametrize("bits", [4, 8, 16, 32])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_product_of_a_few_tokens_is_exact_and_ignores_the_other_tokens(dtype, bits, rank):
    torch.manual_seed(0)
    x = torch.randn(23, 96).to(dtype)
    weight = torch.randn(21, 96).to(torch.bfloat16 if bits == 16 else torch.float32)
    matrix = [weight]
    if bits < 16:
        matrix = [torch.randint(256, (21, 12 * bits), dtype=torch.uint8), *(torch.randn(2, 21, 3) / 2**bits).half()]
        plain.dequantize(*matrix, weight)
    a, b = torch.randn(rank, 96), torch.randn(21, rank)
    adapter = cpu_decode.Adapter(a, b, 0.1) if rank else None
    out = cpu_decode.linear(x, matrix, adapter)
    expected = x.double() @ (weight.double() + 0.1 * b.double() @ a.double()).T
    torch.testing.assert_close(out.double(), expected, atol=1e-4, rtol=torch.finfo(dtype).eps)
    for count in (1, 2, 4):
        assert torch.equal(cpu_decode.linear(x[-count:], matrix, adapter), out[-count:])


@needs_kernels
@pytest.mark.parametrize("soft_cap", [None, 2.0])
@pytest.mark.parametrize(("dtype", "atol"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)], ids=str)
def test_the_kernel_for_decoding_attention_equals_pytorch(dtype, atol, soft_cap):
    torch.manual_seed(0)
    keys, values = torch.randn(2, 5, 2, 50, 48).to(dtype)
    q = torch.randn(4, 6, 48).to(dtype)
    slots = torch.tensor([4, 0, 1, 3])
    rows = sdpa.CachedRows(slots, slots, counts=torch.tensor([1, 16, 50, 37]), longest=50)
    expected = sdpa.decode_attention(q.float(), keys.float(), values.float(), rows, soft_cap)
    torch.testing.assert_close(
        cpu_decode.decode_attention(q, keys, values, rows, soft_cap).float(), expected, atol=atol, rtol=0
    )


@needs_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_kernel_that_writes_the_cache_equals_pytorch(dtype):
    torch.manual_seed(0)
    x, up = (4 * torch.randn(300, 3, 96)).to(dtype).chunk(2, -1)
    cache = torch.zeros(2, 5, 3, 7, 48, dtype=dtype)
    expected = cache.clone()
    slots, places = torch.tensor([4, 0, 4]), torch.tensor([6, 2, 0])
    cpu_decode.write_cache(*cache, slots, places, x[:3], up[:3])
    expected[0][slots, :, places], expected[1][slots, :, places] = x[:3], up[:3]
    assert torch.equal(cache, expected)
