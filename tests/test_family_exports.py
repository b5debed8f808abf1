"""Exports of the newer families, loaded by transformers, peft and mlx-lm."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from chat_support import tune, write_chats
from checkpoint_support import (
    IDS,
    MULTIMODAL,
    cases,
    edit_config,
    edit_tensors,
    mlx_lm_logits,
    our_logits,
    stored_tensors,
    transformers_logits,
    write_checkpoint,
)
from family_support import MODELS, WINDOW
from support import built_once

import homespun
from homespun.loading.adapters import Adapter
from homespun.loading.sources import open_model

ALL = [*MODELS, *MULTIMODAL]
NOT_IN_MLX_LM = {"lfm3": "no definition of lfm3", "gemma3": "final_logit_softcapping"}
WITHOUT_WINDOW_IN_MLX_LM = ("gemma2", "phi3")


def shared_run(name):
    """Two tests export the same run of each family, so it is trained once."""
    built_once(("tuned", name), lambda: tune_checkpoint(name), {"base": "base", "runs/run": "runs/run"})


def tune_checkpoint(name, **settings):
    """Two steps move the logits far."""
    folder = write_checkpoint(name)
    if name == "phi4-longrope":  # so that the prompt of an export's check stays within the short factors
        edit_config(folder, lambda config: config | {"original_max_position_embeddings": 128})
    write_chats()
    tune(**{"steps": 2, "batch_size": 2, "lr": 0.02, "eval_every": 0} | settings)


def load(folder, name):
    loader = transformers.AutoModelForImageTextToText if name in MULTIMODAL else transformers.AutoModelForCausalLM
    model, report = loader.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def assert_reads_back(folder):
    """As `--adapter` reads it."""
    run = open_model("run")
    adapter = Adapter.open(folder, run.model_spec)
    adapter.require_fit(run.model_spec)
    np.testing.assert_equal(dict(adapter.tensors(run.model_spec)), dict(run.weights))


@pytest.mark.parametrize("name", cases(ALL, quick=["qwen3.5-moe-vl", "qwen3-moe"]))
def test_transformers_and_peft_give_our_logits(name, caplog):
    shared_run(name)
    expected = our_logits("run")
    assert np.abs(expected - our_logits("base")).max() > 0.05
    np.testing.assert_allclose(transformers_logits(load(homespun.export("run", "hf"), name)), expected, atol=2e-4)

    folder = homespun.export("run", "adapter", format="adapter")
    adapted = peft.PeftModel.from_pretrained(load("base", name), folder)
    np.testing.assert_allclose(transformers_logits(adapted), expected, atol=2e-4)
    assert_reads_back(folder)
    if name.startswith("qwen3.5") and name in MULTIMODAL:  # this class is the decoder alone, under shorter names
        assert "AutoModelForImageTextToText" in caplog.text
        with pytest.raises(ValueError, match="not found in the base model"):  # and no adapter that does nothing
            peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("base"), folder)


@pytest.mark.mlx
@pytest.mark.parametrize("name", cases([name for name in ALL if name not in NOT_IN_MLX_LM], quick=["qwen3.5-moe"]))
def test_mlx_lm_gives_our_logits(name):
    shared_run(name)
    ids = IDS[:WINDOW] if name in WITHOUT_WINDOW_IN_MLX_LM else IDS
    expected = our_logits("run", ids)
    base = homespun.export("base", "mlx", format="mlx")
    adapter = homespun.export("run", "adapter", format="mlx-adapter")
    np.testing.assert_allclose(mlx_lm_logits(base, adapter, ids), expected, atol=2e-4)
    assert_reads_back(adapter)
    if name in ("qwen3-moe", "lfm2"):
        np.testing.assert_allclose(transformers_logits(load(base, name)), our_logits("base"), atol=2e-4)

    quantized = homespun.export("run", "quantized", format="mlx", quant_bits=8, dtype="float32")
    np.testing.assert_allclose(mlx_lm_logits(quantized, ids=ids), our_logits(quantized, ids), atol=2e-4)
    assert np.std(our_logits(quantized, ids) - expected) < 0.2 * np.std(expected)


@pytest.mark.parametrize("name", NOT_IN_MLX_LM)
def test_what_mlx_lm_would_compute_otherwise_is_refused(name):
    write_checkpoint(name)
    with pytest.raises(homespun.InputError, match=NOT_IN_MLX_LM[name]):
        homespun.export("base", "out", format="mlx")


@pytest.mark.parametrize("method", ["qlora", "full"])
def test_a_multimodal_model_is_exported_whole(method):
    folder = write_checkpoint("qwen3.5-vl")
    edit_tensors(folder, lambda tensors: tensors | {"mtp.fc.weight": torch.rand(3, 4).bfloat16()})
    write_chats()
    tune(method=method, steps=1, lr=0.01)
    base, exported = stored_tensors("base"), stored_tensors(homespun.export("run", "out"))
    assert base.keys() == exported.keys()
    spare = [name for name in base if "language_model" not in name]
    assert len(spare) > 10 and all(torch.equal(base[name], exported[name]) for name in spare)
    assert Path("out/preprocessor_config.json").read_text() == Path("base/preprocessor_config.json").read_text()


@pytest.mark.parametrize("name", cases(["gemma3-vl", "qwen3-moe-vl", "gemma4-small-vl", "qwen3.5-vl"], ["gemma3-vl"]))
def test_a_full_fine_tune_whose_base_is_gone_is_exported_as_a_text_model(name, caplog):
    tune_checkpoint(name, method="full", lr=0.001)
    shutil.rmtree("base")
    exported = load(homespun.export("run", "out"), name="a text model")
    assert "none of the other towers" in caplog.text
    np.testing.assert_allclose(transformers_logits(exported), our_logits("run"), atol=2e-4)


def test_from_scratch_takes_the_decoder_of_a_multimodal_config():
    write_checkpoint("qwen3.5-vl")
    homespun.train(model="base/config.json", from_scratch=True, data="corpus.jsonl", steps=1, seq_len=32, name="run")
    exported = load(homespun.export("run", "out"), name="a text model")
    np.testing.assert_allclose(transformers_logits(exported), our_logits("run"), atol=2e-4)


@pytest.mark.parametrize("parameters", [["gate_up_proj", "down_proj"], ["gate_up_proj"], ["down_proj"]])
def test_an_adapter_that_peft_made_for_experts_is_read(parameters):
    write_checkpoint("gemma4-moe-vl")
    config = peft.LoraConfig(
        r=2,
        target_modules=r".*language_model.*\.q_proj",
        target_parameters=[f"experts.{parameter}" for parameter in parameters],
        init_lora_weights=False,
    )
    adapted = peft.get_peft_model(load("base", "gemma4-moe-vl"), config)
    adapted.save_pretrained("theirs")
    write_chats()
    tune(adapter="theirs", steps=1, lr=1e-12, eval_every=0)
    np.testing.assert_allclose(our_logits("run"), transformers_logits(adapted), atol=2e-4)


def test_an_adapter_on_another_is_joined_for_each_expert():
    tune_checkpoint("qwen3.5-moe", lora_targets=["experts"])
    tune("second", model="run", steps=2, lr=0.02, lora_targets=["down_proj", "attention"], lora_dropout=0.1)
    adapted = peft.PeftModel.from_pretrained(
        load("base", "qwen3.5-moe"), homespun.export("second", "out", format="adapter")
    )
    np.testing.assert_allclose(transformers_logits(adapted), our_logits("second"), atol=2e-4)


def adapted_names(name, **settings):
    tune(name, steps=1, eval_every=0, **settings)
    modules = json.loads(Path("runs", name, "run.json").read_text())["lora"]["modules"]
    return {module.split(".", 3)[3] for module in modules}


def test_lora_targets_name_the_matrices_of_a_hybrid(caplog):
    write_checkpoint("lfm2")
    write_chats()
    attention = {f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")}
    mlp = {f"feed_forward.w{number}" for number in (1, 2, 3)}
    assert adapted_names("mixers", lora_targets=["attention"]) == attention | {"conv.in_proj", "conv.out_proj"}
    assert "what takes its place" not in caplog.text
    assert adapted_names("llama-words", lora_targets=["q", "k", "v", "o", "gate", "up", "down"]) == attention | mlp
    assert "in 2 layers. To adapt that too, add in_proj, out_proj." in caplog.text
    with pytest.raises(homespun.InputError, match=r"no 'experts'.*Use all, attention, mlp or in_proj"):
        tune("none", lora_targets=["experts"])


def test_the_stop_token_may_be_among_the_decoders_keys():
    folder = write_checkpoint("qwen3.5-vl")
    (folder / "generation_config.json").unlink()
    edit_config(folder, lambda config: config | {"text_config": config["text_config"] | {"eos_token_id": 7}})
    assert open_model("base").stops == {7, 298}
