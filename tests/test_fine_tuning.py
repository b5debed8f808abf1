"""Full fine-tuning, LoRA and QLoRA against transformers, peft and mlx-lm."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from chat_support import FACT, QUESTION, chat, teach, tune, write_chats, write_model
from support import (
    CPUS,
    DEVICES,
    GPUS,
    assert_same_run,
    checkpoint,
    column,
    gradients_of,
    interrupt,
    metrics,
    tensors,
    train,
    write_rows,
)

import homespun
from homespun.backends.engine import ExecutionConfig, open_engine
from homespun.backends.torch.compiling import can_compile
from homespun.data.batching import IGNORE_INDEX, Batch, Example, trained_tokens
from homespun.data.packing import split_micro_batches
from homespun.hardware.devices import find_device, installed
from homespun.inference.loading import load_engine
from homespun.loading.adapters import PEFT_PREFIX, Adapter
from homespun.loading.sources import open_model
from homespun.model.lora import LoraConfig
from homespun.model.quantization import QuantConfig, dequantize, quantize
from homespun.model.spec import ModelSpec
from homespun.optim.rules import Optimizer

if installed("mlx"):
    import mlx.core as mx
    import mlx_lm

IDS = list(range(40, 90))
METHODS = {
    "lora": {"lora_dropout": 0.3, "lr": 3e-3},
    "qlora": {"method": "qlora", "lr": 3e-3},
    "full": {"method": "full", "lr": 1e-3},
    "lean": {"method": "full", "lr": 1e-3, "weight_storage": "bfloat16", "optimizer_bits": 8},
}


@pytest.fixture(autouse=True)
def chats(workplace):
    write_chats()


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture
def copy_reference_run(shared_folder):
    """Gives the test a copy of an unbroken run, which is trained only once for each method and device."""

    def copy(name, method, device):
        shared_name = f"{method}-{device.replace(':', '-')}"
        shared_run = shared_folder / "runs" / shared_name
        if not shared_run.exists():
            shutil.copytree(".", shared_folder, ignore=shutil.ignore_patterns("runs"), dirs_exist_ok=True)
            with contextlib.chdir(shared_folder):
                tune(shared_name, **reference_settings(method, device))
        shutil.copytree(shared_run, f"runs/{name}")

    return copy


def reference_settings(method, device):
    """Six steps of four rows reach into a third epoch. The other devices checkpoint one layer's gradients."""
    recompute = "off" if device == "cpu" else 1
    return METHODS[method] | {"steps": 6, "precision": "float32", "device": device, "recompute": recompute}


def our_logits(name, device="cpu"):
    return load_engine(open_model(name), device, "float32").start_generation().extend(IDS)


def their_logits(model):
    if isinstance(model, torch.nn.Module):
        return model(torch.tensor([IDS])).logits[0, -1].detach().numpy()
    return np.array(model(mx.array([IDS]))[0, -1])


def random_adapter(model, **options):
    options = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False} | options
    adapted = peft.get_peft_model(model, peft.LoraConfig(**options))
    adapted.save_pretrained("adapter")
    return adapted


def chat_like_examples(count):
    """Examples of unequal lengths, of which only the later tokens are trained."""
    rng = np.random.default_rng(0)
    examples = []
    for row in range(count):
        tokens = rng.integers(0, 297, rng.integers(12, 60), dtype=np.int32)
        targets = tokens[1:].copy()
        targets[: rng.integers(1, 8)] = IGNORE_INDEX
        examples.append(Example(tokens[:-1], targets, row=row))
    return examples


def lora_engine(base, model_spec, adapters, device):
    optimizer = Optimizer("adamw", 0, 0.9, 0.95)
    engine = open_engine(find_device(device), model_spec, ExecutionConfig(loss_chunk=64), optimizer)
    weights = dict(base.converted(model_spec)) | adapters
    engine.load_tensors(weights.items())
    return engine


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_loss_and_adapter_gradients_equal_peft(family, device):
    adapted = random_adapter(write_model(family=family))
    examples = chat_like_examples(5)
    count = trained_tokens(examples)
    expected = 0.0
    for example in examples:  # one at a time: no packing and no padding
        logits = adapted(torch.tensor(example.inputs[None])).logits[0]
        targets = torch.tensor(example.targets).long()
        expected += torch.nn.functional.cross_entropy(logits, targets, ignore_index=IGNORE_INDEX, reduction="sum")
    (expected / count).backward()

    base = open_model("base")
    adapter = Adapter.open("adapter", base.model_spec)
    model_spec = ModelSpec(base.model_spec.config, adapter.lora)
    engine = lora_engine(base, model_spec, dict(adapter.tensors(model_spec)), device)
    for batch in split_micro_batches(examples, 2, 64, engine.packs_sequences):
        engine.forward_backward(batch, 1 / count)
    assert engine.loss_and_grad_norm()[0] / count == pytest.approx(expected.item() / count, abs=1e-5)
    theirs = {
        name.removeprefix(PEFT_PREFIX).replace(".default", ""): parameter.grad.numpy()
        for name, parameter in adapted.named_parameters()
        if parameter.requires_grad
    }
    ours = gradients_of(engine)
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], atol=2e-5, err_msg=name)


@pytest.mark.parametrize(
    ("device", "kernels"), [("cpu", True), ("cpu", False), pytest.param("cuda:0", False, marks=pytest.mark.cuda)]
)
def test_packed_examples_do_not_see_each_other(device, kernels, monkeypatch):
    if not kernels:
        monkeypatch.setattr("homespun.backends.torch.kernels.library", lambda: None)
    write_model()
    engine = load_engine(open_model("base"), device)
    first, other, last = chat_like_examples(3)
    alone = engine.score(Batch.of([last]))[0]
    for before in (first, other):
        packed = engine.score(Batch.of([before, last]))[0]
        np.testing.assert_allclose(packed[-len(alone) :], alone, atol=1e-5 if device == "cpu" else 0.1)


def assert_close_to_reference(name, method):
    for key in ("loss", "val_loss"):
        tolerance = 2e-2 if method == "lean" else 1e-4
        np.testing.assert_allclose(column(name, key), column("reference", key), atol=tolerance)


@pytest.mark.parametrize("method", METHODS)
def test_micro_batches_and_gradient_checkpointing_change_nothing(method, copy_reference_run):
    write_model()
    copy_reference_run("reference", method, "cpu")
    tune("split", **reference_settings(method, "cpu") | {"micro_batch": 1, "recompute": "on"})
    assert_close_to_reference("split", method)
    assert column("reference")[-1] < column("reference")[0] - 0.3


@pytest.mark.parametrize("device", ["mlx:cpu", *GPUS])
@pytest.mark.parametrize("method", METHODS)
def test_back_ends_agree(method, device, copy_reference_run):
    write_model()
    copy_reference_run("reference", method, "cpu")
    copy_reference_run("other", method, device)
    assert_close_to_reference("other", method)


@pytest.mark.parametrize("device", CPUS)
@pytest.mark.parametrize("method", METHODS)
def test_resumes_bit_for_bit(method, device, copy_reference_run):
    write_model()
    copy_reference_run("unbroken", method, device)
    interrupt(4, tune, **reference_settings(method, device))
    tune(**reference_settings(method, device))
    assert_same_run("unbroken", "run")


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_qlora_with_dropout_equals_eager(device):
    write_model(num_hidden_layers=1)
    if device == "cpu":
        can_compile(torch.device("cpu"))  # its trial graph must not be counted below
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
    settings = {
        "method": "qlora",
        "lora_dropout": 0.3,
        "lr": 0.01,
        "lora_targets": "v,down",
        "precision": "float32",
        "steps": 2,
    }
    tune("eager", **settings)
    tune("compiled", **settings, compile="on", device=device)
    np.testing.assert_allclose(column("compiled"), column("eager"), atol=1e-4)
    if device == "cpu":  # the two halves of a layer serve every layer and every length
        counters = torch._dynamo.utils.counters
        assert counters["stats"]["unique_graphs"] == 2
        assert not counters["graph_break"]


def test_each_adapter_setting_has_an_effect():
    write_model()
    write_chats(count=2)
    usual = tune(steps=2, batch_size=2).val_loss
    changes = {
        "lora_rank": 2,
        "lora_alpha": 3,
        "lora_dropout": 0.5,
        "quant_bits": 8,
        "train_on": "all",
        "chat_template": "plain",
    }
    for key, value in changes.items():
        assert tune(key, steps=2, batch_size=2, **{key: value}).val_loss != usual, key
    tune("few", steps=2, lora_layers=1, lora_targets="q,mlp", recompute="on")
    weights = checkpoint("few").tensors("model.safetensors")
    assert {name.partition(".lora_")[0] for name in weights} == {
        "model.layers.1.self_attn.q_proj",
        "model.layers.1.mlp.gate_proj",
        "model.layers.1.mlp.up_proj",
        "model.layers.1.mlp.down_proj",
    }
    assert all(weights[name].any() for name in weights)


@pytest.mark.parametrize(
    "change",
    [
        {"width": 8},
        {"method": "full", "lora_rank": 4},
        {"method": "lora", "quant_bits": 4},
        {"lora_targets": "qq"},
        {"lora_layers": 3},
    ],
    ids=str,
)
def test_a_setting_that_would_be_ignored_is_refused(change):
    write_model()
    with pytest.raises(homespun.InputError, match=list(change)[-1]):
        tune(**change)


def transformers_answer(model, path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    inputs = tokenizer.apply_chat_template(chat(QUESTION)["messages"], add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=40)[0]
    prompt_length = inputs["input_ids"].shape[1]
    return tokenizer.decode(tokens[prompt_length:-1])  # the last is the stop token


def mlx_answer(model, tokenizer):
    prompt = tokenizer.apply_chat_template(chat(QUESTION)["messages"], add_generation_prompt=True)
    return mlx_lm.generate(model, tokenizer, prompt, max_tokens=40)


@pytest.mark.mlx
@pytest.mark.parametrize(
    ("method", "device"),
    [("lora", "cpu"), ("qlora", "cpu"), ("full", "cpu"), pytest.param("lora", "mlx:cpu", marks=pytest.mark.slow)],
)
def test_a_taught_fact_survives_every_export(method, device):
    write_model()
    before = {path: path.read_bytes() for path in Path("base").iterdir()}
    scale = {} if method == "full" else {"lora_alpha": 24}  # not the default, so that an export must carry it
    teach(method=method, device=device, sample_prompts=[QUESTION], batch_size=1, **scale)
    assert metrics(key="val_loss")[-1]["samples"] == {QUESTION: FACT}
    assert metrics(key="val_loss")[-1]["val_accuracy"] == 1
    merged = homespun.export("run", "merged")
    for name in ("run", merged):
        assert homespun.generate(name, QUESTION, temperature=0, device=device) == FACT
    theirs = transformers.AutoModelForCausalLM.from_pretrained(merged)
    assert transformers_answer(theirs, merged) == mlx_answer(*mlx_lm.load("merged")) == FACT
    np.testing.assert_allclose(their_logits(theirs), our_logits("run"), atol=1e-4)
    if method == "lora":
        homespun.export("run", "for-peft", format="adapter")
        homespun.export("run", "for-mlx", format="mlx-adapter")
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained("for-peft")
        in_mlx = mlx_lm.load("base", adapter_path="for-mlx")
        assert transformers_answer(adapted, "for-peft") == mlx_answer(*in_mlx) == FACT
        for model in (adapted, in_mlx[0]):
            np.testing.assert_allclose(their_logits(model), our_logits("run"), atol=1e-4)
    assert before == {path: path.read_bytes() for path in Path("base").iterdir()}


def never_learned(model):
    """Gives the chat markers one and the same embedding, as in a base model that never saw them."""
    embedding = model.model.embed_tokens.weight.data
    embedding[297:] = embedding[297].clone()


@pytest.mark.parametrize(
    "base", [{"template": None}, {"change": never_learned}], ids=["no template", "untrained markers"]
)
def test_a_base_model_learns_to_stop(base):
    write_model(end="<|endoftext|>", **base)
    teach(batch_size=1)
    path = homespun.export("run", "merged")
    assert homespun.generate("run", QUESTION, temperature=0) == FACT
    assert transformers_answer(transformers.AutoModelForCausalLM.from_pretrained(path), path) == FACT
    assert homespun.preview(model="base", data="fact.jsonl").examples[0].trained_text == FACT + "<|endoftext|>"


def test_an_interactive_chat_keeps_its_history(cli, monkeypatch):
    write_model()
    teach(data=write_rows("two.jsonl", [chat("Who?", "Zorblat.", "Who?", "Still him.")]), batch_size=1)
    monkeypatch.setattr("sys.stdin", io.StringIO("Who?\nWho?\n"))
    assert cli("generate", "--run", "run", "--temperature", 0)[:2] == (0, "Zorblat.\nStill him.\n")


def test_a_merge_that_would_round_the_fine_tune_away_is_refused():
    write_model()
    tune("slight", lr=1e-5)
    teach(batch_size=1)
    with pytest.raises(homespun.HomespunError, match="round away"):
        homespun.export("slight", "merged", dtype="bfloat16")
    assert not Path("merged").exists()
    assert homespun.generate(homespun.export("run", "merged", dtype="bfloat16"), QUESTION, temperature=0) == FACT


def test_a_wrong_export_is_caught_and_not_left_behind(monkeypatch):
    write_model()
    tune(steps=2, lr=0.01)
    monkeypatch.setattr("homespun.loading.pretrained.Pretrained.merged", lambda self, *place: self.frozen(*place))
    with pytest.raises(homespun.HomespunError, match="differ"):
        homespun.export("run", "merged")
    assert not list(Path().glob("*merged"))


def test_a_large_export_is_sharded(monkeypatch):
    write_model(tie_word_embeddings=False)
    tune(method="full", steps=1)
    monkeypatch.setattr("homespun.exporters.weight_files.MAX_SHARD_BYTES", 10**5)
    path = homespun.export("run", "merged")
    assert len(list(path.glob("model-*"))) > 2
    np.testing.assert_allclose(
        their_logits(transformers.AutoModelForCausalLM.from_pretrained(path)), our_logits("run"), atol=1e-4
    )


@pytest.mark.mlx
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bits", [4, 6, 8])
def test_checkpoints_that_mlx_lm_quantized(bits, device):
    write_model(tie_word_embeddings=bits != 6)
    mlx_lm.convert("base", "small", quantize=True, q_bits=bits, dtype="float32")
    base_logits = our_logits("small", device)
    np.testing.assert_allclose(base_logits, their_logits(mlx_lm.load("small")[0]), atol=1e-4)
    tune(model="small", device=device, steps=2, batch_size=1, lr=0.01, eval_every=0)
    trained = our_logits("run", device)
    assert np.abs(trained - base_logits).max() > 0.01
    homespun.export("run", "for-mlx", format="mlx-adapter")
    np.testing.assert_allclose(their_logits(mlx_lm.load("small", adapter_path="for-mlx")[0]), trained, atol=1e-4)
    np.testing.assert_allclose(our_logits(homespun.export("run", "merged"), device), trained, atol=1e-4)


@pytest.mark.slow
@pytest.mark.mlx
@pytest.mark.parametrize("device", DEVICES)
def test_a_checkpoint_that_mlx_lm_quantized_learns_a_fact(device):
    write_model()
    mlx_lm.convert("base", "small", quantize=True, q_bits=4, dtype="float32")
    teach(model="small", device=device, batch_size=1)
    homespun.export("run", "for-mlx", format="mlx-adapter")
    assert mlx_answer(*mlx_lm.load("small", adapter_path="for-mlx")) == FACT
    assert homespun.generate(homespun.export("run", "merged"), QUESTION, temperature=0) == FACT


@pytest.mark.mlx
@pytest.mark.parametrize("bits", [4, 8])
def test_quantization_is_what_mlx_reads_and_loses_half_a_level_at_most(bits):
    matrix = np.random.default_rng(bits).normal(size=(7, 128)).astype(np.float32)
    matrix[3] = 0
    parts = quantize(matrix, QuantConfig(bits, 64))
    scales = mx.array(parts["scales"].astype(np.float32))
    biases = mx.array(parts["biases"].astype(np.float32))
    theirs = np.array(mx.dequantize(mx.array(parts["weight"]), scales, biases, group_size=64, bits=bits))
    np.testing.assert_allclose(dequantize(parts, QuantConfig(bits, 64)), theirs, atol=1e-6)
    assert (np.abs(theirs - matrix) <= 0.51 * parts["scales"].repeat(64, 1) + 2e-3).all()


def test_a_qlora_base_stays_quantized_through_the_backward_pass():
    write_model()
    base = open_model("base")
    modules = tuple(base.model_spec.linears)
    lora = LoraConfig(rank=4, alpha=8, dropout=0, modules=modules)
    model_spec = ModelSpec(base.model_spec.config, lora, dict.fromkeys(modules, QuantConfig(bits=4, group=64)))
    adapters = {name: model_spec.initial(name, seed=0) for name in model_spec.trained}
    engine = lora_engine(base, model_spec, adapters, "cpu")
    saved = []

    def save(tensor):
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        engine.forward_backward(Batch.of(chat_like_examples(1)), 1.0)
    assert any(tensor.dtype == torch.uint8 for tensor in saved)
    mlp_matrix = [64, 128]
    assert not any(tensor.is_floating_point() and sorted(tensor.shape) == mlp_matrix for tensor in saved)


@pytest.mark.mlx
def test_starts_from_an_adapter_of_peft_or_mlx_lm():
    from mlx.utils import tree_flatten
    from mlx_lm.tuner.utils import linear_to_lora_layers

    expected = their_logits(random_adapter(write_model(), target_modules=["q_proj", "down_proj"], use_rslora=True))
    tune("from-peft", adapter="adapter", lr=1e-20, steps=1)
    np.testing.assert_allclose(our_logits("from-peft"), expected, atol=1e-4)

    model, _ = mlx_lm.load("base")
    parameters = {"rank": 3, "scale": 1.5, "dropout": 0.0}
    model.freeze()
    linear_to_lora_layers(model, 1, parameters)
    weights = {name: mx.random.normal(array.shape) * 0.1 for name, array in tree_flatten(model.trainable_parameters())}
    model.load_weights(list(weights.items()), strict=False)
    Path("theirs").mkdir()
    mx.save_safetensors("theirs/adapters.safetensors", weights)
    Path("theirs/adapter_config.json").write_text(json.dumps({"num_layers": 1, "lora_parameters": parameters}))
    tune("from-mlx", adapter="theirs", lr=1e-20, steps=1)
    np.testing.assert_allclose(our_logits("from-mlx"), their_logits(model), atol=1e-4)

    write_model("shallow", num_hidden_layers=1)
    with pytest.raises(homespun.InputError, match=r"layers\.1"):
        tune(model="shallow", adapter="theirs")


@pytest.mark.parametrize("device", CPUS)
def test_lean_storage_never_rounds_updates_away(device):
    write_model(num_hidden_layers=1, change=lambda model: model.bfloat16())
    # Each update is far below the spacing of bfloat16. Every step sees the same row, so that the updates add up.
    write_chats(count=1)
    settings = {"method": "full", "lr": 2e-6, "schedule": "constant", "steps": 12, "batch_size": 1, "eval_every": 0}
    tune("exact", **settings, device=device)
    tune("lean", **settings, device=device, weight_storage="bfloat16", optimizer_bits=8)
    name = "model.layers.0.mlp.up_proj.weight"
    start = open_model("base").weights[name].astype(np.float32)
    lean = tensors("lean")
    # The residue holds the low bits of the float32 weight.
    joined = (lean[name].astype(np.float32).view(np.int32) + lean[f"{name}:residue"]).view(np.float32)
    moved = tensors("exact")[name] - start
    assert np.linalg.norm(joined - start - moved) < 0.1 * np.linalg.norm(moved)
    assert (lean[name].itemsize, lean[f"{name}:mean"].itemsize, lean[f"{name}:square"].itemsize) == (2, 1, 1)


def test_a_run_is_a_model_to_fine_tune():
    train("pretrained", width=64)
    tune("text", model="pretrained", data="corpus.jsonl", seq_len=32, lr=0.01)
    assert column("text")[0] < column("pretrained")[0] - 0.5
    teach(model="text", seq_len=64, method="full", steps=60, batch_size=1)
    assert homespun.generate("run", QUESTION, temperature=0) == FACT
    with pytest.raises(homespun.InputError, match="another --name"):
        tune("pretrained", model="pretrained", overwrite=True)


@pytest.mark.mlx
def test_an_adapter_trained_on_another_is_exported_for_the_published_base(caplog):
    write_model()
    short = {"steps": 2, "batch_size": 1, "lr": 0.02, "eval_every": 0}
    tune("first", lora_rank=2, lora_alpha=6, lora_targets="q,down", **short)
    tune("second", model="first", lora_rank=4, lora_targets="q,v", lora_layers=1, **short)
    expected = our_logits("second")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(homespun.export("second", "for-peft", format="adapter"))
    assert adapted.peft_config["default"].base_model_name_or_path == str(Path("base").resolve())
    np.testing.assert_allclose(their_logits(adapted), expected, atol=1e-4)
    homespun.export("second", "for-mlx", format="mlx-adapter")
    np.testing.assert_allclose(their_logits(mlx_lm.load("base", adapter_path="for-mlx")[0]), expected, atol=1e-4)
    assert "takes the template" not in caplog.text

    tune("third", model="second", method="qlora", **short)
    with pytest.raises(homespun.InputError, match="quantized merge"):
        homespun.export("third", "inexact", format="adapter")


def test_an_mlx_adapter_warns_that_its_template_stays_behind(caplog):
    write_model()
    tune(chat_template="plain", steps=1, batch_size=1, eval_every=0)
    homespun.export("run", "for-mlx", format="mlx-adapter")
    assert "takes the template from the base" in caplog.text


def test_adapters_refuse_a_base_that_has_changed():
    write_model()
    tune(steps=1)
    with pytest.raises(homespun.InputError, match="inside"):
        homespun.export("run", "base/merged")
    shutil.rmtree("base")
    write_model(change=never_learned)
    with pytest.raises(homespun.InputError, match="weights have changed"):
        homespun.generate("run", "Who?")
