"""Attention patterns, against transformers' Llama with a dense attention written out here."""

import json
import shutil
import uuid
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from chat_support import tune, write_chats, write_model
from support import (
    CPUS,
    DEVICES,
    assert_same_run,
    column,
    gradients_of,
    interrupt,
    mlx_peak_growth,
    reference_model,
    train,
)
from torch.nn.attention import flex_attention
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

import homespun
from homespun.backends.engine import ExecutionConfig, open_engine
from homespun.backends.torch import flex
from homespun.backends.torch.block_attention import BlockSparseAttention
from homespun.data.batching import IGNORE_INDEX, Batch, Example
from homespun.hardware.devices import find_device
from homespun.model import attention_code
from homespun.model.block_mask import make_block_mask
from homespun.model.config import PATTERN, read_model_config
from homespun.model.masks import AttentionPattern
from homespun.model.spec import ModelSpec
from homespun.optim.rules import Optimizer

EXAMPLE = Path(__file__).parent.parent / "examples" / "attention.py"
USER_CODE = EXAMPLE.read_text() + "\ndef odd_rows(b, h, q, k):\n    return (b % 2 == 1) & (k % 3 == 0)\n"
HEADS = 6  # not a power of two, which ALiBi treats differently
GROUP = 3  # query heads for each key head
EOS_ID = 7
PROMPT_LENGTH = 11
LENGTHS = [37, 37, 37, 21, 30]
SLOPES = build_alibi_tensor(torch.ones(1, 2), HEADS, torch.float32)[:, 0, 1, None, None]


class Case(NamedTuple):
    """A pattern as a user writes it, and the same pattern for the dense reference."""

    mask: str = "causal"
    score: str = ""
    sees: Callable | None = None  # of (row, head, query, key, same document)
    changes: Callable | None = None  # of (scores, head, distance, the layer's module)


def capped_relative_bias(scores, head, distance, module):
    bias = module.relative_bias.weight[head, distance.clamp(-5, 5) + 5]
    return 1.5 * ((scores + bias) / 1.5).tanh()


CASES = {
    "window": Case(mask="window(9)", sees=lambda b, h, q, k, same: q - k < 9),
    "sinks": Case(mask="window(5) or first(3)", sees=lambda b, h, q, k, same: (q - k < 5) | (k < 3)),
    "prefix": Case(mask=f"prefix({PROMPT_LENGTH})"),
    "documents": Case(mask="documents and not first(1)", sees=lambda b, h, q, k, same: same & (k > 0)),
    "blocks": Case(mask="blocks(4, 2, 3)", sees=lambda b, h, q, k, same: (q // 4 - k // 4 <= 1) | (k % 12 < 4)),
    "alibi": Case(score="alibi", changes=lambda scores, h, distance, module: scores - SLOPES * distance),
    "relative": Case(score="relative(5), softcap(1.5)", changes=capped_relative_bias),
    "user": Case(
        mask="landmarks(5) or odd_rows",
        score="fade(0.5)",
        sees=lambda b, h, q, k, same: (k % 5 == h % 5) | ((k % 3 == 0) & bool(b % 2)),
        changes=lambda scores, h, distance, module: scores - 0.5 * distance.abs().log1p(),
    ),
}


def pattern_named(name):
    attention_code.trust(USER_CODE)
    code = USER_CODE if name == "user" else ""
    return AttentionPattern(mask=CASES[name].mask, score=CASES[name].score, code=code, eos_id=EOS_ID)


def dense_attention(name, example):
    """An attention function for transformers that holds every score of this one example."""
    case = CASES[name]
    length = len(example.inputs)
    head, query, key = torch.meshgrid(torch.arange(HEADS), torch.arange(length), torch.arange(length), indexing="ij")
    seen = key <= query
    if name == "prefix":
        seen |= key < PROMPT_LENGTH
    if case.sees:
        documents = torch.tensor(example.inputs == EOS_ID).cumsum(0)
        seen &= case.sees(example.row, head, query, key, documents[query] == documents[key])

    def attention(module, q, k, v, *args, scaling, **kwargs):
        scores = q @ k.repeat_interleave(GROUP, 1).mT * scaling
        if case.changes:
            scores = case.changes(scores, head, query - key, module)
        weights = scores.masked_fill(~seen, -1e30).softmax(-1) * seen
        return (weights @ v.repeat_interleave(GROUP, 1)).transpose(1, 2), None

    return attention


@cache
def dense_reference(name):
    """The model with the gradients of a hundredth of its loss, that summed loss, and the first example's logits."""
    model = reference_model(hidden_size=96, num_attention_heads=HEADS)
    if name == "relative":
        for layer in model.model.layers:
            layer.self_attn.relative_bias = torch.nn.Embedding(HEADS, 11)
    loss = 0
    logits = []
    for example in examples_of(LENGTHS):
        transformers.AttentionInterface.register("dense", dense_attention(name, example))
        model.set_attn_implementation("dense")
        logits.append(model(torch.tensor(example.inputs[None])).logits[0])
        targets = torch.tensor(example.targets).long()
        loss += torch.nn.functional.cross_entropy(logits[-1], targets, ignore_index=IGNORE_INDEX, reduction="sum")
    (loss / 100).backward()
    return model, loss.item(), logits[0].detach()


def engine_with(model, pattern, device, **execution):
    config = model.config.to_dict()
    if pattern:
        config[PATTERN] = pattern.to_json()
    model_spec = ModelSpec(read_model_config(config))
    execution.setdefault("attention_block", 128 if "cuda" in device else 8)
    execution.setdefault("attention", "blockwise" if pattern else "fused")
    optimizer = Optimizer("adamw", 0, 0.9, 0.95)
    engine = open_engine(find_device(device), model_spec, ExecutionConfig(**execution), optimizer)
    state = model.state_dict()
    engine.load_tensors((name, state[name].numpy().copy()) for name in model_spec.tensors)
    return engine


def examples_of(lengths):
    examples = []
    for row, length in enumerate(lengths):
        tokens = np.random.default_rng(row).integers(0, 16, length + 1, dtype=np.int32)
        targets = tokens[1:].copy()
        targets[: PROMPT_LENGTH - 1] = IGNORE_INDEX
        examples.append(Example(tokens[:-1], targets, row=row))
    return examples


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_loss_gradients_and_generation_equal_a_dense_reference(name, device):
    model, loss, logits = dense_reference(name)
    engine = engine_with(model, pattern_named(name), device, recompute=1)
    examples = examples_of(LENGTHS)
    if engine.packs_sequences:
        micro_batches = [examples[:3], examples[3:]]
    else:
        micro_batches = [examples[:3], examples[3:4], examples[4:]]
    for micro_batch in micro_batches:
        engine.forward_backward(Batch.of(micro_batch), 1 / 100)
    assert engine.loss_and_grad_norm()[0] == pytest.approx(loss, rel=1e-5)
    gradients = gradients_of(engine)
    for key, parameter in model.named_parameters():
        np.testing.assert_allclose(gradients[key], parameter.grad, atol=3e-5, err_msg=key)

    tokens = examples[0].inputs.tolist()
    generation = engine.start_generation()
    for start, end in [(0, 13), (13, 14), (14, 33), (33, 34)]:
        np.testing.assert_allclose(generation.extend(tokens[start:end]), logits[end - 1], atol=2e-4)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_gets_the_same_pattern(name):
    """Its forward pass runs on a CPU, which checks all that is handed to it on CUDA."""
    block_mask = make_block_mask(pattern_named(name), HEADS, 16, Batch.of(examples_of([40, 25])))
    attention = BlockSparseAttention(block_mask, torch.device("cpu"))
    torch.manual_seed(0)
    q = torch.randn(65, HEADS, 16)  # (tokens, heads, head_dim)
    k = torch.randn(65, HEADS // GROUP, 16)
    v = torch.randn(65, HEADS // GROUP, 16)
    table = torch.randn(HEADS, 11)
    heads_first = [x[None].transpose(1, 2) for x in (q, k, v)]
    flexed = flex.attention(*heads_first, table, attention.flex_mask)
    torch.testing.assert_close(flexed[0].transpose(0, 1), attention(q, k, v, table), atol=1e-5, rtol=1e-5)
    # Uncompiled, it ignores the lists of blocks.
    partial = block_mask.live & ~block_mask.full
    expected = flex_attention.BlockMask.from_kv_blocks(*attention.flex_mask.block_lists[:4], BLOCK_SIZE=16)
    assert np.array_equal(expected.to_dense()[0, 0].bool(), block_mask.live)
    assert np.array_equal(expected.kv_num_blocks[0, 0], partial.sum(1))
    by_keys = [expected.q_num_blocks, expected.q_indices, expected.full_q_num_blocks, expected.full_q_indices]
    torch.testing.assert_close(attention.flex_mask.block_lists[4:], by_keys)


@pytest.mark.parametrize(
    ("mask", "block", "live"), [("causal", 128, 528), ("window(256)", 128, 93), ("window(256)", 64, 310)]
)
def test_masked_blocks_are_skipped(mask, block, live):
    assert make_block_mask(AttentionPattern(mask), 2, block, Batch.of(examples_of([4096]))).live.sum() == live


@pytest.mark.mlx
def test_mlx_holds_no_score_matrix():
    model = reference_model(num_hidden_layers=1)

    def result_and_peak(length, attention):
        engine = engine_with(model, None, "mlx:cpu", attention=attention, attention_block=64)

        def passes():
            engine.forward_backward(Batch.of(examples_of([length])), 1.0)
            engine.synchronize()

        peak = mlx_peak_growth(passes)
        return engine.loss_and_grad_norm(), peak

    fused, fused_peak = result_and_peak(1024, "fused")
    blockwise, blockwise_peak = result_and_peak(1024, "blockwise")
    half_length_peak = max(result_and_peak(512, "blockwise")[1] for _ in range(3))
    assert blockwise == pytest.approx(fused, rel=1e-4)
    assert blockwise_peak < fused_peak / 4
    assert blockwise_peak < 2.2 * half_length_peak  # it grows with the length, and not with its square


def test_plain_attention_goes_blockwise_only_when_memory_is_short():
    settings = {"model": "2m", "heads": 8, "seq_len": 4096, "hardware": "m1-16gb"}  # too narrow for Metal's kernel
    assert not homespun.plan(**settings).blockwise
    tight = homespun.plan(**settings, memory_limit="800MB")
    assert tight.blockwise
    assert tight.fits


@pytest.mark.mlx
def test_own_code_trains_alike_resumes_and_is_not_run_unasked(cli):
    shutil.copy(EXAMPLE, "mine.py")
    pattern = {
        "attention_code": "mine.py",
        "attention_mask": "documents and (window(4) or landmarks(3))",
        "attention_score": "fade(0.5), relative(4)",
    }
    train("plain")
    train("unbroken", **pattern)
    train("mlx", **pattern, device="mlx:cpu", micro_batch=3, attention_block=16)
    np.testing.assert_allclose(column("mlx"), column("unbroken"), atol=1e-4)
    assert abs(column("plain")[-1] - column("unbroken")[-1]) > 1e-3
    interrupt(3, **pattern)
    train(**pattern)
    assert_same_run("run", "unbroken")

    Path("mine.py").write_text(EXAMPLE.read_text() + "# changed")
    with pytest.raises(homespun.InputError, match="content of attention_code"):
        train(**pattern)
    status, _, err = cli("export", "--run", "run", "--out-path", "out")
    assert status == 2
    assert "landmarks(3)" in err
    assert not Path("out").exists()

    # As if the run had come from someone else, with code that this machine has never trusted.
    manifest = json.loads(Path("runs/run/run.json").read_text())
    manifest["config"][PATTERN]["code"] += f"open('ran', 'w').close()  # {uuid.uuid4()}"
    Path("runs/run/run.json").write_text(json.dumps(manifest))
    status, _, err = cli("generate", "--run", "run", "--max-tokens", 2)
    assert status == 2
    assert "--trust-remote-code" in err
    assert not Path("ran").exists()
    assert cli("generate", "--run", "run", "--max-tokens", 2, "--trust-remote-code")[0] == 0
    assert Path("ran").exists()


def test_a_window_exports_as_mistral_and_nothing_else():
    train(attention_mask="window(5)", steps=20)
    path = homespun.export("run", "out")
    prompt = "The weaver cards wool. Our dyer folds flax."
    theirs = transformers.pipeline("text-generation", str(path), device="cpu")
    assert theirs.model.config.sliding_window == 5
    expected = theirs(prompt, do_sample=False, max_new_tokens=8, return_full_text=False)[0]["generated_text"]
    assert homespun.generate("run", prompt, temperature=0, max_tokens=8) == expected
    for kind in ("mlx", "gguf"):
        with pytest.raises(homespun.InputError, match="sliding window of 5"):
            homespun.export("run", kind, format=kind)


@pytest.mark.parametrize("device", CPUS)
def test_a_prefix_never_sees_its_own_target(device):
    """On random text, only a leak could take the loss below chance."""
    rng = np.random.default_rng(0)
    Path("noise.txt").write_text("".join(rng.choice(list("abcdefgh"), 30_000)))
    train(
        data="noise.txt",
        tokenizer="bytes",
        vocab_size=None,
        attention_mask="prefix(24)",
        layers=1,
        steps=40,
        lr=0.02,
        device=device,
    )
    assert np.log(8) - 0.02 < column(key="val_loss")[-1] < 2.6
    assert column(key="val_bits_per_byte")[-1] == pytest.approx(column(key="val_loss")[-1] / np.log(2), rel=0.01)


@pytest.mark.mlx
def test_a_chat_prefix_is_its_prompt_however_chats_are_packed():
    write_model()
    write_chats()
    tune("plain", steps=2)
    tune("packed", steps=2, attention_mask="prefix")
    tune("rows", steps=2, attention_mask="prefix", device="mlx:cpu")
    np.testing.assert_allclose(column("packed"), column("rows"), atol=1e-4)
    assert abs(column("packed")[0] - column("plain")[0]) > 1e-3


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"attention_mask": "windw(4)"}, "Did you mean window"),
        ({"attention_mask": "window"}, "size"),
        ({"attention_mask": "window(0)"}, "above 0"),
        ({"attention_mask": "window(4) & first(2)"}, "write a name"),
        ({"attention_mask": "open('x', 'w')"}, "write a name"),
        ({"attention_mask": "prefix"}, "needs a length"),
        ({"attention_score": "alibi and"}, "attention_score cannot be"),
        ({"attention_score": "softcap(0)"}, "above 0"),
        ({"attention_code": EXAMPLE}, "no effect"),
        ({"attention_code": EXAMPLE, "attention_mask": "fade(1)"}, "fails: TypeError"),
    ],
    ids=str,
)
def test_a_bad_pattern_is_refused_before_any_work(settings, words):
    with pytest.raises(homespun.InputError, match=words):
        train(**settings)
    assert not Path("runs/run").exists()
