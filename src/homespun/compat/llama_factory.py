"""LLaMA-Factory's configs for pretraining, fine-tuning and learning from preferences, with their dataset_info.json.

A key that the file leaves out gets LLaMA-Factory's default, so that the file means what it meant there. That is where
the default values below come from.
"""

import re
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from homespun.compat.translation import Translation
from homespun.errors import InputError
from homespun.storage.files import read_json

# This maps the names of columns in dataset_info.json to those in the setting `columns`.
COLUMNS = {
    "prompt": "prompt",
    "query": "context",
    "response": "completion",
    "messages": "messages",
    "system": "system",
    "tools": "tools",
    "history": "history",
    "images": "images",
    "chosen": "chosen",
    "rejected": "rejected",
    "kto_tag": "label",
}
# Homespun recognizes LLaMA-Factory's default columns, and these values of its ShareGPT tags, without being told.
DEFAULT_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
TAGS = {
    "role_tag": ("from", "role"),
    "content_tag": ("value", "content"),
    "user_tag": ("human", "user"),
    "assistant_tag": ("gpt", "assistant", "model", "bot"),
    "system_tag": ("system",),
    "observation_tag": ("observation", "tool"),
    "function_tag": ("function_call",),
}
ADAMW_NAMES = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_8bit", "paged_adamw_8bit", "adamw_bnb_8bit")
STAGES = {
    "sft": "supervised fine-tuning",
    "pt": "continued pretraining, on plain text",
    "dpo": "pairs of a chosen and a rejected answer",
    "kto": "answers that are labelled good or bad",
}
PAIR_OBJECTIVES = {"sigmoid": "dpo", "orpo": "orpo", "simpo": "simpo"}  # by `pref_loss`
# The stages that learn from preferences, with the columns that each needs of a dataset and that no other takes.
PREFERENCE_STAGES = {"dpo": ("chosen", "rejected"), "kto": ("kto_tag",)}
# Their keys. Each stage passes over those that it does not read.
PREFERENCE_KEYS = ("pref_*", "dpo_label_smoothing", "simpo_gamma", "kto_*_weight", "ld_alpha", "ref_model*")
SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}
# These keys do not change what is learned. They are listed by the reason that the user is given.
HARMLESS_KEYS = {
    "`homespun train` always trains, validates and plots": (
        "do_train",
        "do_eval",
        "plot_loss",
        "compute_accuracy",
        "logging_*",
        "include_*",
    ),
    "data is tokenized once, into a cache that notices changes": (
        "overwrite_cache",
        "tokenized_path",
        "*_num_workers",
        "dataloader_*",
        "preprocessing_*",
        "cache_dir",
    ),
    "the plan chooses how to compute, with the same result": (
        "flash_attn",
        "use_unsloth*",
        "enable_liger_kernel",
        "per_device_eval_batch_size",
        "deepspeed",
        "ddp_*",
        "neat_packing",
        "packing",
        "gradient_checkpointing",
        "disable_gradient_checkpointing",
        "low_cpu_mem_usage",
    ),
    "the same command resumes, and the last and best checkpoints are kept": (
        "overwrite_output_dir",
        "save_only_model",
        "save_total_limit",
        "save_strategy",
        "load_best_model_at_end",
    ),
    "Homespun does not train on video": ("video_*",),
}


class DatasetEntry(NamedTuple):
    """An entry of dataset_info.json, in the terms of the settings `data` and `columns`."""

    source: str
    columns: list[str]
    has_images: bool = False


def recognizes(values: dict[str, Any]) -> bool:
    return "model_name_or_path" in values


def translate(config: Translation) -> None:
    stage = config.one_of("stage", STAGES, default="sft")
    _translate_objective(config, stage)
    config.copy("model_name_or_path", "model")
    config.copy("max_samples", "max_rows")
    config.copy("trust_remote_code", "trust_remote_code")
    if config.get("output_dir") is not None:
        config.put("output_dir", name=_path(config.get("output_dir")).name)
    config.copy("cutoff_len", "seq_len", default=2048)
    config.copy("seed", "seed", default=42)
    if stage == "pt":
        config.skip("every token of plain text is trained", "template", "train_on_prompt", "mask_history")
    else:
        _translate_chats(config, stage)

    datasets = _translate_data(config, stage)
    _translate_method(config, stage)
    _translate_images(config, any(entry.has_images for entry in datasets))
    _translate_optimizer(config)
    _translate_length(config)
    _translate_logging(config)
    for reason, patterns in HARMLESS_KEYS.items():
        config.skip(reason, *patterns)
    config.require_off("Homespun has no such feature. Remove the key to train without it", "*")


def _path(value: object) -> Path:
    """A path with either kind of slash, as these configs are often written on Windows."""
    return Path(*PureWindowsPath(str(value)).parts)


def _translate_objective(config: Translation, stage: str) -> None:
    if stage == "dpo":
        objective = PAIR_OBJECTIVES[config.one_of("pref_loss", PAIR_OBJECTIVES, default="sigmoid")]
        config.note(STAGES[stage], "stage")
        remark = "whose next-token loss covers the prompt too, as in TRL" if objective == "orpo" else ""
        config.put("pref_loss", objective=objective, remark=remark)
        config.require_off("Homespun has no such term", "dpo_label_smoothing", "pref_bco_weight")
        if config.get("ld_alpha") not in (None, 1):
            config.refuse("ld_alpha", "Homespun weighs all the tokens of an answer alike")
    else:
        objective = "kto" if stage == "kto" else "sft"
        config.put("stage", objective=objective, remark=STAGES[stage])

    if objective == "kto":
        config.copy("kto_chosen_weight", "desirable_weight", default=1)
        config.copy("kto_rejected_weight", "undesirable_weight", default=1)
    if objective == "simpo":
        config.copy("simpo_gamma", "simpo_gamma", default=0.5)
    if objective in ("dpo", "simpo"):
        config.copy("pref_ftx", "nll_weight", default=0)
    if objective in ("dpo", "kto"):
        config.require_off("the reference is always the model as the run began", "ref_model*")
    if stage in PREFERENCE_STAGES:
        config.copy("pref_beta", "beta", default=0.1)
        config.require_off(f"Homespun's {objective} has no weight for a next-token loss", "pref_ftx")
    config.skip(f"the objective is {objective}", *PREFERENCE_KEYS)


def _translate_chats(config: Translation, stage: str) -> None:
    config.note("the model's chat template is used; --chat-template names another", "template")
    if stage in PREFERENCE_STAGES:
        config.skip("a preference is about the last answer", "train_on_prompt", "mask_history")
        return
    if config.get("train_on_prompt"):
        config.put("train_on_prompt", train_on="all")
    if config.get("mask_history"):
        config.put("mask_history", train_on="last")


def _translate_data(config: Translation, stage: str) -> list[DatasetEntry]:
    """Also returns the datasets that the run will read, as far as they are known."""
    data_keys = ("dataset*", "eval_dataset", "media_dir", "val_size")
    info_path = _path(config.get("dataset_dir", "data")) / "dataset_info.json"
    if "data" in config.overridden:
        config.skip("--data takes its place", *data_keys)
        return []
    if config.planning and not info_path.exists():
        config.skip(f"{info_path.parent} has no dataset_info.json", *data_keys)
        return []

    info = read_json(info_path)
    train = [_dataset_entry(info, name, info_path, stage) for name in _dataset_names(config, "dataset")]
    val = [_dataset_entry(info, name, info_path, stage) for name in _dataset_names(config, "eval_dataset")]
    if not train:
        config.refuse("dataset", "it should name an entry of dataset_info.json")
    columns = train[0].columns
    if any(entry.columns != columns for entry in train + val):
        config.refuse("dataset", "its files name their columns differently, and Homespun uses one mapping for all")
    config.put("dataset", data=[entry.source for entry in train])
    if val:
        config.put("eval_dataset", val_data=[entry.source for entry in val])
    if columns:
        config.put("dataset_dir", columns=columns)
    config.note("where dataset_info.json is", "dataset_dir")
    config.note("without eval_dataset, Homespun chooses how much data to hold out", "val_size")
    if config.get("mix_strategy", "concat") != "concat":
        config.copy("interleave_probs", "mix")
    config.note("the files are shuffled together, or weighted by mix", "mix_strategy")
    return train + val


def _dataset_names(config: Translation, key: str) -> list[str]:
    names = str(config.get(key, "")).split(",")
    return [name.strip() for name in names if name.strip()]


def _dataset_entry(info: dict[str, Any], name: str, info_path: Path, stage: str) -> DatasetEntry:
    entry = info.get(name)
    if not isinstance(entry, dict) or not ("file_name" in entry or "hf_hub_url" in entry):
        raise InputError(f"{info_path} has no {name} with a file_name or an hf_hub_url.")
    _check_stage(entry, name, info_path, stage)
    unsupported = ["num_samples"] if entry.get("num_samples") else []
    unsupported += [key for key in entry.get("columns", {}) if key not in COLUMNS]
    unsupported += [key for key, tag in entry.get("tags", {}).items() if tag not in TAGS.get(key, ())]
    if "hf_hub_url" not in entry:
        unsupported += [key for key in ("folder", "script_url", "cloud_file_name") if entry.get(key)]
    elif entry.get("folder") and entry.get("subset"):
        unsupported.append("folder beside the subset")
    if unsupported:
        raise InputError(f"{info_path}: Homespun does not support the {unsupported[0]} of {name}.")

    if "hf_hub_url" in entry:
        subset = f"{entry['folder'].rstrip('/')}/" if entry.get("folder") else entry.get("subset") or ""
        source = f"hf:{entry['hf_hub_url']}:{subset}:{entry.get('split', 'train')}"
    else:
        source = str(info_path.parent / _path(entry["file_name"]))
    if stage == "pt":  # LLaMA-Factory takes the text from the prompt's column, to which it would join a query.
        named = entry.get("columns", {})
        if not named.get("prompt") or named.get("query"):
            raise InputError(
                f"{info_path}: for stage pt, the columns of {name} should name its text as prompt, and have no query."
            )
        return DatasetEntry(source=source, columns=[f"text={named['prompt']}"])
    columns = [
        f"{COLUMNS[key]}={column}"
        for key, column in sorted(entry.get("columns", {}).items())
        if column not in (key, DEFAULT_COLUMNS.get(key))
    ]
    return DatasetEntry(source=source, columns=columns, has_images="images" in entry.get("columns", {}))


def _check_stage(entry: dict[str, Any], name: str, info_path: Path, stage: str) -> None:
    needs_ranking = stage == "dpo"
    if bool(entry.get("ranking")) != needs_ranking:
        raise InputError(
            f"{info_path}: for stage {stage}, the ranking of {name} should be {str(needs_ranking).lower()}."
        )
    for its_stage, keys in PREFERENCE_STAGES.items():
        for key in keys:
            if bool(entry.get("columns", {}).get(key)) != (stage == its_stage):
                should = "should name" if stage == its_stage else "should not name"
                raise InputError(f"{info_path}: for stage {stage}, the columns of {name} {should} {key}.")


def _translate_method(config: Translation, stage: str) -> None:
    method = config.one_of("finetuning_type", ["lora", "full"], default="lora")
    config.put("finetuning_type", method="qlora" if config.get("quantization_bit") else method)
    config.copy("quantization_bit", "quant_bits")
    has_reference = config.settings["objective"] in ("dpo", "kto")
    remark = "the reference has this adapter too, where LLaMA-Factory's has none" if has_reference else ""
    config.put("adapter_name_or_path", adapter=config.get("adapter_name_or_path"), remark=remark)
    config.skip("Homespun always uses affine quantization", "quantization_*", "double_quantization")
    if method == "lora" and not config.get("adapter_name_or_path"):
        config.copy("lora_rank", "lora_rank", default=8)
        config.copy("lora_alpha", "lora_alpha", default=2 * config.positive("lora_rank", 8))
        config.copy("lora_target", "lora_targets")
        if stage not in PREFERENCE_STAGES:
            config.copy("lora_dropout", "lora_dropout")
    if method == "lora" and stage in PREFERENCE_STAGES and config.overridden.get("method") != "full":
        config.put("lora_dropout", lora_dropout=0, remark="as LLaMA-Factory turns dropout off in this stage")
    config.skip("no new adapter is made", "lora_rank", "lora_alpha", "lora_dropout", "lora_target")
    if config.get("fp16"):
        config.put("fp16", precision="float16")
    config.note("Homespun uses bfloat16 wherever the hardware has it", "bf16")


def _translate_images(config: Translation, has_images: bool) -> None:
    config.copy("image_max_pixels", "image_max_pixels")
    template = str(config.get("template", ""))
    # Qwen3's models have a tower only where there are images, and otherwise refuse a setting for it.
    has_tower = has_images if template.startswith("qwen3") else re.search("vl|smolvlm|idefics", template)
    if has_tower and not config.get("image_max_pixels"):
        config.put("image_max_pixels", image_max_pixels=768 * 768)
    if config.get("freeze_vision_tower") is False:
        config.put("freeze_vision_tower", train_vision=True)
    config.note(
        "train_vision freezes or trains the vision tower and its projector together",
        "freeze_vision_tower",
        "freeze_multi_modal_projector",
    )
    config.skip("the model's minimum image size applies", "image_min_pixels")
    config.skip("images are looked for beside the data", "media_dir")


def _translate_optimizer(config: Translation) -> None:
    name = config.one_of("optim", ADAMW_NAMES, default="adamw_torch")
    if config.get("use_muon"):
        if config.settings["method"] != "full" and not config.overridden.keys() & {"method", "optimizer"}:
            config.refuse("use_muon", "Homespun's Muon is for whole matrices, so it needs finetuning_type: full")
        config.put("use_muon", optimizer="muon", remark="which takes the learning rate on the same scale")
        config.skip("use_muon chooses the optimizer", "optim")
    else:
        config.put("optim", optimizer="adamw", optimizer_bits=8 if "8bit" in name else None)
    config.copy("learning_rate", "lr", default=5e-5)
    config.copy("weight_decay", "weight_decay", default=0)
    config.copy("max_grad_norm", "grad_clip", default=1)
    config.copy("adam_beta1", "beta1")
    config.copy("adam_beta2", "beta2", default=0.999)
    config.copy("adam_epsilon", "eps")

    scheduler = config.one_of("lr_scheduler_type", SCHEDULES, default="linear")
    config.put("lr_scheduler_type", schedule=SCHEDULES[scheduler], min_lr_ratio=0)
    if config.get("warmup_ratio") and not config.get("warmup_steps"):
        config.copy("warmup_ratio", "warmup")
        config.skip("warmup_ratio sets the warm-up", "warmup_steps")
    else:
        config.copy("warmup_steps", "warmup", default=0)
        config.skip("warmup_steps sets the warm-up", "warmup_ratio")


def _translate_length(config: Translation) -> None:
    micro_batch = config.number("per_device_train_batch_size", 8)
    accumulation = config.number("gradient_accumulation_steps", 1)
    config.put(
        "per_device_train_batch_size",
        batch_size=micro_batch * accumulation,
        remark="times the gradient accumulation, for all devices together",
    )
    config.note("part of batch_size", "gradient_accumulation_steps")
    if config.number("max_steps", -1) > 0:
        config.copy("max_steps", "steps")
        config.skip("max_steps sets the length", "num_train_epochs")
    else:
        config.copy("num_train_epochs", "epochs", default=3)
        config.skip("num_train_epochs sets the length", "max_steps")


def _translate_logging(config: Translation) -> None:
    config.copy("eval_steps", "eval_every")
    config.copy("save_steps", "save_every")
    config.note("eval_every sets when to validate", "eval_strategy", "evaluation_strategy")
    report_to = config.get("report_to", [])
    trackers = [name for name in ("tensorboard", "wandb") if name in report_to or report_to == "all"]
    if trackers:
        config.put("report_to", track=trackers)
    config.skip("Homespun tracks with tensorboard and wandb", "report_to", "run_name", "swanlab*", "use_swanlab")
