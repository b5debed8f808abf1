"""Other tools' configs, flags and run folders."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from chat_support import write_chats, write_model
from safetensors.torch import save_file
from support import column, reference_model, write_corpus, write_rows

import homespun
from homespun.commands.planning import Machine, plan_job
from homespun.compat.legacy_runs import LegacyRun
from homespun.compat.translation import flattened
from homespun.config_files import read_settings
from homespun.loading.sources import open_model
from homespun.runs.folder import RunFolder

SPECIALS = {"special_tokens": {"pad": "<pad>", "bos": "<bos>", "eos": "<eos>"}}
PRETRAIN = {
    "name": "Loom (tiny)",
    "overwrite": True,
    "data": {
        "input_file": "corpus.jsonl",
        "validation_file": "val.jsonl",
        "tokenizer_path": "tokenizer",
        "preprocessing": {"max_context_size": 32, "chunk_overlap": 8},
        "tokenizer": {"normal_vocab_size": 256} | SPECIALS,
    },
    "model": {
        "architecture": "llama",
        "dimensions": {"hidden_size": 32, "intermediate_size": 64, "num_layers": 2},
        "attention": {
            "num_heads": 4,
            "num_kv_heads": 2,
            "head_dim": 16,
            "use_flash_attention": True,
            "use_flex_attention": False,
            "flash_block_size": 64,
        },
        "normalization": {"rms_norm_eps": "1e-6"},
        "rope": {"theta": 5000, "traditional": False, "scaling": None},
        "misc": {"tie_word_embeddings": True},
    },
    "training": {
        "hyperparameters": {
            "batch_size": 2,
            "gradient_accumulation_steps": 2,
            "iters": 12,
            "learning_rate": "2e-2",
            "weight_decay": 0.01,
        },
        "scheduler": {"type": "cosine_with_warmup", "warmup_steps": 2, "min_lr_ratio": 0.1},
        "optimization": {"optimizer": "muon", "betas": [0.8, 0.99]},
    },
    "logging": {"log_dir": "logs", "steps": {"checkpoint_interval": 6, "validation_interval": 4}},
    "system": {"seed": 42, "device": "gpu", "distributed": False, "devices": ["mlx"], "cuda_devices": [0, 1]},
}
FACTORY = {
    "model_name_or_path": "base",
    "stage": "sft",
    "finetuning_type": "lora",
    "dataset": "mine",
    "template": "qwen",
    "lora_rank": 4,
    "lora_target": "q_proj,v_proj",
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 3,
    "num_train_epochs": 1.0,
    "max_samples": 6,
    "warmup_ratio": 0.1,
    "output_dir": r"saves\base\sft",
    "use_dora": False,
}


def write_config(values, **changes):
    """A change's key has two underscores between levels."""
    values = json.loads(json.dumps(values))
    for key, value in changes.items():
        *path, last = key.split("__")
        section = values
        for part in path:
            section = section.setdefault(part, {})
        section[last] = value
    Path("config.yaml").write_text(yaml.safe_dump(values))
    return "config.yaml"


def translated(values, **changes):
    return read_settings({"config": write_config(values, **changes)})


def write_legacy_run(has_bpe=True):
    write_corpus("val.jsonl", 1, 5)
    folder = Path("runs", PRETRAIN["name"])
    (folder / "checkpoints").mkdir(parents=True)
    if has_bpe:  # Theirs is a bare tokenizer.json that adds no BOS.
        homespun.tokenizer(data="corpus.jsonl", vocab_size=300, out_path=folder / "tokenizer", **SPECIALS)
        (folder / "tokenizer/tokenizer_config.json").unlink()
        definition = json.loads((folder / "tokenizer/tokenizer.json").read_text())
        (folder / "tokenizer/tokenizer.json").write_text(json.dumps(definition | {"post_processor": None}))
    shutil.move(write_config(PRETRAIN, data__tokenizer_path="tokenizer" if has_bpe else None), folder)
    model = reference_model(
        head_dim=16, rope_theta=5000, tie_word_embeddings=True, vocab_size=300 if has_bpe else 259, eos_token_id=None
    )
    weights = {name: tensor.detach() for name, tensor in model.named_parameters()}
    save_file(weights, folder / "checkpoints/step_final_model.safetensors")
    save_file({name: tensor / 2 for name, tensor in weights.items()}, folder / "checkpoints/step_8_model.safetensors")
    (folder / "checkpoints/step_8_state.json").write_text('{"step": 8}')
    lines = [f"Step {step}: loss={6 - step / 10:.3e} | tok/s=1.50K | toks=64 | lr=2.000e-02" for step in (0, 4, 8)]
    (folder / "log.txt").write_text("\n".join([*lines, "Step 9 validation: val_loss=5.100e+00 | val_ppl=164.02"]))
    return model


def test_mlx_pretrain_configs_go_from_tokenizer_to_export(cli):
    write_corpus("val.jsonl", 1, 5)
    bpe = {"name": "BPE", "data": {"input_file": "corpus.jsonl", "max_texts_to_train_on": 50, "tokenizer": SPECIALS}}
    bpe["tokenizer"] = {"vocab_size": 290, "output_dir": "tokenizer"}
    assert cli("tokenizer", "--config", write_config(bpe))[0] == 0

    status, _, err = cli("train", "--config", write_config(PRETRAIN))
    assert status == 0
    assert all(f"  {key}: " in err for key, _ in flattened(PRETRAIN))
    assert "Using the CPU" in err or torch.cuda.is_available() or torch.backends.mps.is_available()
    manifest = RunFolder.named("Loom (tiny)").manifest()
    expected = {
        "steps": 6,
        "batch_size": 4,
        "eval_every": 2,
        "save_every": 3,
        "beta1": 0.8,
        "weight_decay": 0.01,
        "lr": 0.0177,
        "attention_block": 64,
    }
    assert expected.items() <= manifest.settings.items()
    assert {"head_dim": 16, "rms_norm_eps": 1e-6, "vocab_size": 290}.items() <= manifest.config.items()
    assert homespun.preview(config="config.yaml").examples[0].text.startswith("<bos>")
    assert "already finished" in cli("train", "--config", "config.yaml")[2]
    assert cli("plot", "Loom (tiny)")[0] == 0
    assert cli("export", "--run", "Loom (tiny)", "--out-path", "out", "--format", "gguf")[0] == 0


def test_the_forks_keys():
    settings = translated(
        PRETRAIN,
        system__distributed=True,
        system__memory_limit=32768,
        training__optimization={"optimizer": "shampoo", "update_period": 50, "ema_momentum": 0.99},
        training__early_stopping={"enabled": True, "patience": 2},
        training__lr_finder={"enabled": True, "max_lr": 0.5},
        logging__wandb=True,
        logging__wandb_entity="mill",
    )
    expected = {
        "device": "mlx,cuda:0,cuda:1",
        "memory_limit": 2**35,
        "shampoo_every": 50,
        "average": 0.99,
        "patience": 2,
        "lr_sweep": [1e-7, 0.5, 100],
        "lr": None,
        "track": ["wandb"],
        "wandb_project": "mill/homespun",
    }
    assert expected.items() <= settings.model_dump().items()


@pytest.mark.parametrize(
    ("values", "change"),
    [
        (PRETRAIN, {"model__architecture": "mixtral"}),
        (PRETRAIN, {"model__misc__num_local_experts": 8}),
        (PRETRAIN, {"training__optimization__ns_steps": 3}),
        (PRETRAIN, {"training__hyperparameters__iters": "many"}),
        (PRETRAIN, {"training__hyperparameters__iters": "inf"}),
        (PRETRAIN, {"model__dimensions__hidden_size": 0}),
        (PRETRAIN, {"model__dimensions__hidden_size": -32}),
        (PRETRAIN, {"model__attention__num_heads": 0}),
        ({"iters": 3, "train": True}, {"fine_tune_type": "dora"}),
        ({"iters": 3, "train": True}, {"optimizer_config__adam__betas": 0.9}),
        (FACTORY, {"stage": "ppo"}),
        (FACTORY, {"pref_loss": "hinge", "stage": "dpo"}),
        (FACTORY, {"dpo_label_smoothing": 0.1, "stage": "dpo"}),
        (FACTORY, {"pref_bco_weight": 1, "stage": "dpo"}),
        (FACTORY, {"ld_alpha": 0, "stage": "dpo"}),
        (FACTORY, {"ref_model": "other", "stage": "dpo"}),
        (FACTORY, {"pref_ftx": 1, "stage": "kto"}),
        (FACTORY, {"pref_ftx": 1, "stage": "dpo", "pref_loss": "orpo"}),
        (FACTORY, {"use_muon": True}),
        (FACTORY, {"neftune_noise_alpha": 5}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_its_key(values, change):
    with pytest.raises(homespun.InputError, match=next(iter(change)).replace("__", ".")):
        read_settings({"config": write_config(values, **change), "data": "corpus.jsonl"})


@pytest.mark.parametrize("text", ["", "# lr: 1\n", "{}", "lr:\n"])
def test_an_empty_config_file_is_refused(text):
    Path("config.yaml").write_text(text)
    with pytest.raises(homespun.InputError, match=r"config\.yaml has no settings"):
        read_settings({"config": "config.yaml"})


@pytest.mark.parametrize("system", [{"device": "gpu"}, {"device": "cpu"}, PRETRAIN["system"] | {"distributed": True}])
def test_a_plans_hardware_replaces_the_files_device(system):
    write_corpus("val.jsonl", 1, 5)
    config = write_config(PRETRAIN, system=system, data__tokenizer_path=None)
    settings = read_settings({"config": config}, planning=True, hardware="m3-max-64gb")
    assert plan_job(settings, Machine("m3-max-64gb")).hardware == "m3-max-64gb"


@pytest.mark.parametrize("has_bpe", [True, False])
def test_an_mlx_pretrain_run_opens(has_bpe):
    model = write_legacy_run(has_bpe)
    name = PRETRAIN["name"]
    before = sorted(Path("runs", name).rglob("*"))
    tokenizer = open_model(name).tokenizer
    ids = tokenizer.bos_ids + tokenizer.encode("The café")
    if has_bpe:
        assert ids[0] == 1
    else:  # The special tokens follow the bytes, in the config file's order, which here is bos, eos, pad.
        assert ids == [256, *"The café".encode()]
    expected = model.generate(torch.tensor([ids]), max_new_tokens=5, do_sample=False)[0].tolist()
    assert "The café" + homespun.generate(name, "The café", temperature=0, max_tokens=5) == tokenizer.decode(expected)
    loss = homespun.eval(name, "val.jsonl").loss
    assert loss == pytest.approx(homespun.eval(homespun.export(name, "out"), "val.jsonl").loss)
    assert loss != homespun.eval(name, "val.jsonl", checkpoint=8).loss
    if has_bpe:  # Drawing is slow, and does not depend on the tokenizer.
        assert homespun.plot(name).exists()
    assert [row["step"] for row in LegacyRun.find(name).metrics()] == [1, 5, 9, 9]
    homespun.train(model=name, data="corpus.jsonl", steps=2, name="tuned", device="cpu")
    assert homespun.eval("tuned", "val.jsonl").loss < loss
    assert sorted(Path("runs", name).rglob("*")) == before


def test_resume_continues_the_schedule_from_their_checkpoint():
    write_legacy_run()
    config = write_config(PRETRAIN, resume={"checkpoint": "runs/Loom (tiny)/checkpoints/step_8"})
    run = homespun.train(config=config, device="cpu")
    assert (run.name, column(run.name, "step")[0], run.steps) == ("Loom (tiny) resumed", 5, 6)
    np.testing.assert_allclose(column(run.name, "lr")[-1], 0.00177)


def test_mlx_lms_config_flags_and_data_folder(cli):
    write_model()
    Path("data").mkdir()
    write_chats("data/train.jsonl")
    write_chats("data/valid.jsonl", 3)
    write_chats("data/test.jsonl", 2)
    options = "--train --iters 4 --learning-rate 1e-3 --lora-layers 1 --grad-checkpoint --steps-per-eval 2"
    status, _, err = cli("train", "--model", "base", "--data", "data", *options.split())
    assert status == 0
    assert "Data: 9 rows" in err and "Validation data: 3 rows" in err
    expected = {"steps": 4, "lr": 1e-3, "lora_layers": 1, "recompute": "on", "eval_every": 2}
    assert expected.items() <= RunFolder.named("base-data").manifest().settings.items()

    lora = {"keys": ["self_attn.q_proj"], "rank": 4, "scale": 10.0, "dropout": 0.0}
    schedule = {"name": "cosine_decay", "warmup": 2, "arguments": ["1e-3", 4, "1e-4"]}
    values = {"model": "base", "train": True, "data": "data", "num_layers": -1, "iters": 4, "adapter_path": "out/mine"}
    homespun.train(config=write_config(values, lora_parameters=lora, lr_schedule=schedule))
    manifest = RunFolder.named("mine").manifest()
    assert (manifest.lora["alpha"], len(manifest.lora["modules"]), manifest.settings["train_on"]) == (40, 2, "all")
    np.testing.assert_allclose(column("mine", "lr"), [5e-4, 1e-3, 5.5e-4, 1e-4])


@pytest.mark.parametrize(
    ("flags", "train_on"),
    [
        ({"data": "corpus.jsonl"}, None),
        ({"data": "notes"}, None),
        ({"data": "chats.jsonl"}, "all"),
        ({"data": "both.jsonl"}, "all"),
        ({"data": "both.jsonl", "columns": "text=prompt"}, None),
    ],
)
def test_mlx_lms_default_of_training_on_prompts_is_for_chats_only(flags, train_on):
    write_chats()
    write_rows("both.jsonl", [{"text": "wool", "prompt": "Who?", "completion": "The weaver."}])
    Path("notes").mkdir()
    Path("notes/wool.txt").write_text("The weaver spins.")
    config = write_config({"model": "base", "train": True, "iters": 4, "data": "/path/to/data"})
    assert read_settings({"config": config} | flags).given.get("train_on") == train_on


def write_dataset_info(**entry):
    Path("data").mkdir(exist_ok=True)
    Path("data/dataset_info.json").write_text(json.dumps({"mine": entry}))


def test_llama_factorys_pretraining_stage_and_muon():
    write_model()
    write_dataset_info(file_name="mine.json", columns={"prompt": "instruction"})
    write_rows("data/mine.json", [{"instruction": "The weaver spins. " * 9, "output": "unused"}] * 6)
    changes = {"stage": "pt", "finetuning_type": "full", "use_muon": True, "train_on_prompt": True}
    config = write_config(FACTORY | changes, cutoff_len=32, max_steps=1)
    homespun.train(config=config)
    assert RunFolder.named("sft").manifest().settings["optimizer"] == "muon"
    text = homespun.preview(config=config).examples[0].text
    assert "weaver" in text and "unused" not in text

    write_dataset_info(file_name="mine.json")
    with pytest.raises(homespun.InputError, match="stage pt, the columns of mine"):
        translated(FACTORY, stage="pt")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"stage": "dpo", "pref_ftx": 0.5, "lora_dropout": 0.1}, {"objective": "dpo", "beta": 0.1, "nll_weight": 0.5}),
        ({"stage": "dpo", "pref_loss": "orpo", "pref_beta": 0.2, "simpo_gamma": 1}, {"objective": "orpo", "beta": 0.2}),
        (
            {"stage": "dpo", "pref_loss": "simpo", "simpo_gamma": 1},
            {"objective": "simpo", "beta": 0.1, "simpo_gamma": 1},
        ),
        (
            {"stage": "kto", "kto_rejected_weight": 2},
            {"objective": "kto", "desirable_weight": 1, "undesirable_weight": 2},
        ),
    ],
)
def test_llama_factorys_preference_stages(changes, expected):
    write_model()
    if changes["stage"] == "dpo":
        columns = {"prompt": "ask", "chosen": "better", "rejected": "worse"}
        write_dataset_info(file_name="mine.json", ranking=True, columns=columns)
        write_rows("data/mine.json", [{"ask": "Who?", "better": "Me.", "worse": "You."}])
    else:
        write_dataset_info(file_name="mine.json", columns={"kto_tag": "liked"})
        write_rows(
            "data/mine.json",
            [{"instruction": "Who?", "output": text, "liked": text == "Me."} for text in ("Me.", "You.")],
        )
    settings = translated(FACTORY, **changes)
    assert settings.given.items() >= (expected | {"lora_dropout": 0}).items()
    first, second = homespun.preview(config="config.yaml").examples
    assert first.label in ("chosen", "good") and first.trained_text.startswith("Me.")
    assert second.label in ("rejected", "bad") and second.trained_text.startswith("You.")
    with pytest.raises(homespun.InputError, match=r"for stage sft, the (ranking|columns) of mine"):
        translated(FACTORY)


def test_llama_factorys_folder_is_honoured_or_refused():
    write_dataset_info(hf_hub_url="owner/code", folder="data/python")
    assert translated(FACTORY).data == ["hf:owner/code:data/python/:train"]
    for entry in ({"file_name": "mine.json"}, {"hf_hub_url": "owner/code", "subset": "small"}):
        write_dataset_info(**entry, folder="python")
        with pytest.raises(homespun.InputError, match=r"the folder.* of mine"):
            translated(FACTORY)


def test_llama_factorys_config_and_dataset_info():
    write_model()
    Path("data").mkdir()
    write_rows("data/mine.json", [{"ask": f"Who {number}?", "reply": "The weaver."} for number in range(9)])
    info = {
        "mine": {"file_name": "mine.json", "columns": {"prompt": "ask", "response": "reply"}},
        "ranked": {"file_name": "mine.json", "ranking": True},
    }
    Path("data/dataset_info.json").write_text(json.dumps(info))
    run = homespun.train(config=write_config(FACTORY))
    manifest = RunFolder.named("sft").manifest()
    assert run.steps == 2
    assert (len(manifest.lora["modules"]), manifest.lora["alpha"]) == (4, 8)
    assert manifest.settings["lr"] == 5e-5
    with pytest.raises(homespun.InputError, match="ranking of ranked"):
        translated(FACTORY, dataset="ranked")
