"""Checkpoints of the newer families as mlx-community publishes them, made here by mlx-lm's own conversion."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from chat_support import tune, write_chats
from checkpoint_support import IDS, cases, edit_tensors, mlx_lm_logits, our_logits, write_checkpoint
from family_support import WINDOW
from support import column

import homespun
from homespun.exporters.mlx_config import mlx_lm_config
from homespun.loading.sources import open_model

pytestmark = pytest.mark.mlx

NAMES = [
    *("qwen3.5-vl", "qwen3.5-moe-vl", "qwen3-moe", "qwen3-vl", "gemma2", "gemma3-vl", "gemma4-small-vl"),
    *("gemma4-moe-vl", "gemma4-unified-vl", "lfm2", "phi3", "smollm3", "ministral3-vl"),
]


def convert(name, bits_of=None, quantize=True):
    """The weights are transformers', and only mlx-lm's code rearranges them. `bits_of` gives a module's bits."""
    from mlx_lm.utils import load_model, quantize_model, save_config, save_model

    folder = write_checkpoint(name, "original", save_original_format=name != "qwen3.5-moe-vl")
    original = open_model(folder)
    spelled_out = mlx_lm_config(original.config, original.model_spec.config)  # as the published configs are
    model, config = load_model(folder, model_config=spelled_out)
    if quantize:
        predicate = bits_of and (lambda path, module: {"bits": bits_of(path), "group_size": 32})
        model, config = quantize_model(model, config, group_size=32, bits=4, quant_predicate=predicate)
    save_model(Path("base"), model)
    save_config(config, "base/config.json")
    for file in folder.glob("tokenizer*.json"):
        shutil.copy(file, "base")


def assert_gives_the_logits_of_mlx_lm(name, device="mlx:cpu"):
    ids = IDS[:WINDOW] if name in ("gemma2", "phi3") else IDS  # mlx-lm has no window for these
    np.testing.assert_allclose(our_logits("base", ids, device), mlx_lm_logits("base", ids=ids), atol=2e-4)


@pytest.mark.parametrize("name", cases(NAMES, quick=["qwen3.5-moe-vl", "gemma4-small-vl"]))
def test_a_quantized_checkpoint_gives_the_logits_of_mlx_lm(name):
    convert(name)
    model_spec = open_model("base").model_spec
    assert {*model_spec.linears, "model.embed_tokens"} <= set(model_spec.quantized)
    for device in ("mlx:cpu", "cpu"):
        assert_gives_the_logits_of_mlx_lm(name, device)


@pytest.mark.parametrize("name", ["qwen3.5-vl", "lfm2"])
def test_an_unquantized_one_does_too(name):
    convert(name, quantize=False)
    assert_gives_the_logits_of_mlx_lm(name)


def test_mixed_bits_are_kept_except_within_one_stack_of_experts():
    bits = {"0.experts.switch_glu.up_proj": 8, "down_proj": 6, "router.proj": 5, "embed_tokens": 3}
    convert("gemma4-moe-vl", lambda path: next((value for end, value in bits.items() if path.endswith(end)), 4))
    quantized = open_model("base").model_spec.quantized
    assert "model.layers.0.experts.gate_up_proj" not in quantized
    assert [quantized[f"model.layers.1.experts.{name}_proj"].bits for name in ("gate_up", "down")] == [4, 6]
    assert_gives_the_logits_of_mlx_lm("gemma4-moe-vl")


def test_what_mlx_vlm_adds_is_left_out(caplog):
    """It keeps the tower, under a name of its own, and for Gemma 3 a copy of the tied head."""

    def add(tensors):
        embedding = {name: tensor for name, tensor in tensors.items() if "embed_tokens" in name}
        head = {name.replace("model.embed_tokens", "lm_head"): tensor for name, tensor in embedding.items()}
        return tensors | head | {"vision_tower.blocks.0.attn.proj.scales": next(iter(embedding.values()))}

    convert("gemma3-vl")
    expected = mlx_lm_logits("base")
    edit_tensors("base", add)
    np.testing.assert_allclose(our_logits("base"), expected, atol=2e-4)
    assert "left out" not in caplog.text


def test_an_adapter_of_mlx_lm_with_two_for_one_stack_is_refused():
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm.tuner.utils import linear_to_lora_layers
    from mlx_lm.utils import load_model

    convert("qwen3-moe")
    model, _ = load_model(Path("base"))
    keys = ["mlp.switch_mlp.gate_proj", "mlp.switch_mlp.up_proj"]
    parameters = {"rank": 2, "scale": 1.0, "dropout": 0.0, "keys": keys}
    linear_to_lora_layers(model.freeze(), 1, parameters)
    Path("theirs").mkdir()
    mx.save_safetensors("theirs/adapters.safetensors", dict(tree_flatten(model.trainable_parameters())))
    Path("theirs/adapter_config.json").write_text(json.dumps({"lora_parameters": parameters}))
    with pytest.raises(homespun.InputError, match="gate_proj and up_proj apart"):
        tune(adapter="theirs", data=write_chats())


WITHOUT_PYTORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "mlx_lm"]))
import homespun
homespun.train(model="base", data="chats.jsonl", name="run", device="mlx:cpu", steps=3, batch_size=9, lr=0.003)
homespun.generate("run", "The weaver", max_tokens=4, device="mlx:cpu")
homespun.export("run", "adapter", format="mlx-adapter")
homespun.export("run", "merged", format="mlx")
"""


@pytest.mark.parametrize("name", cases(["qwen3.5-moe-vl", "gemma4-small-vl", "lfm2"], quick=[]))
def test_it_trains_generates_and_exports_without_pytorch(name):
    convert(name)
    write_chats()
    done = subprocess.run([sys.executable, "-c", WITHOUT_PYTORCH], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert column()[-1] < column()[0]
    expected = our_logits("run")
    np.testing.assert_allclose(mlx_lm_logits("base", "adapter"), expected, atol=2e-4)
    np.testing.assert_allclose(mlx_lm_logits("merged"), expected, atol=2e-4)
