"""Config files of mlx-pretrain and of its distributed fork.

A key does here what its name says, even where it had no effect there. The default values below are theirs.
"""

import json
import math
from pathlib import Path
from typing import Any

from homespun.compat.translation import Translation, in_steps

HYPER = "training.hyperparameters"
OPTIM = "training.optimization"
MODEL_KEYS = {
    "model.dimensions.hidden_size": "width",
    "model.dimensions.intermediate_size": "mlp_width",
    "model.dimensions.num_layers": "layers",
    "model.attention.num_heads": "heads",
    "model.attention.num_kv_heads": "kv_heads",
    "model.attention.head_dim": "head_dim",
    "model.normalization.rms_norm_eps": "norm_eps",
    "model.rope.theta": "rope_theta",
    "model.misc.attention_bias": "attention_bias",
    "model.misc.mlp_bias": "mlp_bias",
    "model.misc.tie_word_embeddings": "tie_embeddings",
}
MODEL_DEFAULTS = {"heads": 8, "tie_embeddings": True}  # for a file that leaves them out
OPTIMIZERS = {
    "adam": "adam",
    "adamw": "adamw",
    "muon": "muon",
    "sgd": "sgd",
    "lion": "lion",
    "shampoo": "shampoo",
    "adamw_enhanced": "adamw",
    "sgd_enhanced": "sgd",
    "hybrid": "muon",  # Its matrix_optimizer may name Shampoo instead.
}
SCHEDULES = {"cosine": "cosine", "cosine_with_warmup": "cosine", "linear": "linear"}
DEFAULT_LAYERS = 8


def recognizes(values: dict[str, Any]) -> bool:
    return isinstance(values.get("data"), dict) and "input_file" in values["data"]


def translate(config: Translation) -> None:
    config.copy("data.input_file", "data")
    config.copy("data.validation_file", "val_data")
    if "tokenizer.vocab_size" in config.values:
        _translate_tokenizer_training(config)
        return

    config.copy("name", "name")
    config.copy("system.seed", "seed")
    config.skip("the same command resumes a run, and --overwrite starts it over", "overwrite")
    accumulation = int(config.number(f"{HYPER}.gradient_accumulation_steps", 1)) or 1
    _translate_batch(config, accumulation)
    _translate_length(config, accumulation)
    _translate_early_stopping(config)
    if config.get("resume.checkpoint") or config.get("data.weight_path"):
        _translate_checkpoint(config, accumulation)
    else:
        config.skip("there is no checkpoint to resume", "resume.*")
        translate_model(config)
        config.copy("data.tokenizer_path", "tokenizer", default="bytes")
        config.settings["special_tokens"] = special_tokens(config)
    config.skip("the tokenizer decides the vocabulary size", "data.tokenizer.normal_vocab_size")
    _translate_optimizer(config)
    _translate_devices(config)
    _translate_memory(config)
    _translate_logging(config, accumulation)


def _translate_tokenizer_training(config: Translation) -> None:
    """They train a tokenizer from a config file of another kind, which suits `homespun tokenizer`."""
    config.copy("tokenizer.vocab_size", "vocab_size")
    config.copy("tokenizer.output_dir", "out_path")
    config.copy("data.max_texts_to_train_on", "max_rows")
    config.settings["special_tokens"] = special_tokens(config)
    config.skip("it is only a label", "name", "tokenizer.type")


def translate_model(config: Translation) -> None:
    config.one_of("model.architecture", ["llama"], default="llama")
    config.put("model.architecture", model="2m", remark="a Llama, with the sizes that the file gives")
    if "model.dimensions.num_layers" not in config.values:
        config.put("model.dimensions.num_layers", layers=DEFAULT_LAYERS)
    for key, setting in MODEL_KEYS.items():
        if not key.startswith("model.misc."):  # The others are numbers. An error should name them as the file does.
            config.positive(key)
        config.copy(key, setting, MODEL_DEFAULTS.get(setting))
    config.settings["init"] = "random"  # from which the file's rates were chosen

    rope_factor = config.get("model.rope.scaling.factor") or config.get("model.rope.scaling")
    if rope_factor:
        rope_scaling = config.get("model.rope.scaling.type") or "linear"
        config.put("model.rope.scaling", rope_scaling=rope_scaling, rope_factor=rope_factor)
        config.note("see model.rope.scaling", "model.rope.scaling.type", "model.rope.scaling.factor")
    config.skip("from scratch, either order of a head's features trains the same model", "model.rope.traditional")
    config.require_off(
        "a Llama has no such part", "model.misc.logit_scale", "model.misc.num_*expert*", "model.rope.scaling*"
    )


def special_tokens(config: Translation) -> list[str]:
    """The value of the setting `special_tokens`, such as ["bos=<bos>", "eos=<eos>"]."""
    pattern = "data.tokenizer.special_tokens.*"
    keys = config.keys_without_notes(pattern)
    config.note("one of special_tokens", pattern)
    return [f"{key.rpartition('.')[2]}={config.get(key)}" for key in keys]


def _translate_batch(config: Translation, accumulation: int) -> None:
    batch_size = config.positive(f"{HYPER}.batch_size", 16) * accumulation
    config.put(f"{HYPER}.batch_size", batch_size=batch_size, remark="full rows, times the gradient accumulation")
    config.note("part of batch_size", f"{HYPER}.gradient_accumulation_steps")

    length_keys = ("data.preprocessing.max_context_size", "model.attention.max_position_embeddings")
    lengths = {key: config.number(key) for key in length_keys if config.get(key)}
    for key in lengths:
        config.put(key, seq_len=min(lengths.values()), remark="in tokens")
    config.skip(
        "documents are packed into full rows, and each token is trained on once", "data.preprocessing.chunk_overlap"
    )


def _translate_length(config: Translation, accumulation: int) -> None:
    if config.get("training.epochs"):
        config.copy("training.epochs", "epochs")
        config.skip("training.epochs sets the length", f"{HYPER}.iters")
    else:
        steps = in_steps(config.number(f"{HYPER}.iters"), accumulation)
        config.put(f"{HYPER}.iters", steps=steps, remark="in optimizer steps")


def _translate_early_stopping(config: Translation) -> None:
    section = "training.early_stopping"
    if not config.get(f"{section}.enabled"):
        config.skip("it is off", f"{section}.*")
        return
    config.one_of(f"{section}.metric", ["val_loss"], default="val_loss")
    config.one_of(f"{section}.mode", ["min"], default="min")
    config.copy(f"{section}.patience", "patience", default=3)
    config.copy(f"{section}.min_delta", "min_delta", default=0.001)
    config.note("as in Homespun", f"{section}.*")


def _translate_checkpoint(config: Translation, accumulation: int) -> None:
    """Training goes on from their weights, as a full fine-tune."""
    resuming = bool(config.get("resume.checkpoint"))
    key = "resume.checkpoint" if resuming else "data.weight_path"
    checkpoint = config.get(key)
    config.put(key, model=checkpoint, method="full")
    name = str(config.get("name"))
    if Path(checkpoint).parent.parent.resolve() == Path("runs", name).resolve():
        config.put("name", name=f"{name} resumed", remark="the old folder is left as it is")
    config.skip(
        "the checkpoint decides the model's sizes and its tokenizer",
        *MODEL_KEYS,
        "model.architecture",
        "model.rope.*",
        "model.misc.*",
        "data.tokenizer*",
    )

    if resuming and not config.get("resume.reset_training_state"):
        state_path = Path(f"{checkpoint}_state.json")
        try:
            micro_batches_done = int(json.loads(state_path.read_bytes())["step"])
        except (OSError, ValueError, KeyError, TypeError):
            config.refuse(key, f"its step cannot be read from {state_path}")
        config.put(key, start_step=micro_batches_done // accumulation)
    config.note("the optimizer state is reset either way, as MLX's has no bias correction", "resume.reset_optimizer")
    config.note("decides start_step", "resume.reset_training_state")


def _translate_optimizer(config: Translation) -> None:
    their_name = config.one_of(f"{OPTIM}.optimizer", OPTIMIZERS, default="adamw")
    name = OPTIMIZERS[their_name]
    if their_name == "hybrid":
        name = config.one_of(f"{OPTIM}.matrix_optimizer", ["muon", "shampoo"], default="muon")
        config.one_of(f"{OPTIM}.non_matrix_optimizer", ["adamw"], default="adamw")
        config.note("part of optimizer", f"{OPTIM}.*matrix_optimizer")
    config.put(f"{OPTIM}.optimizer", optimizer=name)
    _translate_learning_rate(config, name)
    _translate_schedule(config)

    # Where a file has both keys for one setting, the later one here wins.
    config.copy(f"{OPTIM}.weight_decay", "weight_decay")
    config.copy(f"{HYPER}.weight_decay", "weight_decay")
    for key in (f"{HYPER}.gradient_clip", f"{OPTIM}.grad_clip_norm"):
        config.put(key, grad_clip=config.get(key), remark="of the gradient's norm")
    config.copy(f"{OPTIM}.ema_momentum", "average")

    if name != "sgd":
        _translate_betas(config)
    if name not in ("sgd", "lion"):
        config.copy(f"{OPTIM}.epsilon", "eps")
        config.copy(f"{OPTIM}.eps", "eps")
    if name in ("sgd", "muon"):
        config.copy(f"{OPTIM}.momentum", "momentum")
        config.copy(f"{OPTIM}.nesterov", "nesterov")
    if name == "muon":
        config.put(f"{OPTIM}.optimizer", embedding_lr_ratio=1.0, remark="one learning rate for all tensors")
        config.one_of(f"{OPTIM}.ns_steps", [5], default=5)
        config.note("as in Homespun", f"{OPTIM}.ns_steps")
    if name == "shampoo":
        _translate_shampoo(config)
    config.skip("it had no effect there, and Homespun has no AMSGrad", f"{OPTIM}.amsgrad")
    config.skip(f"{name} has no such setting", f"{OPTIM}.*")


def _translate_betas(config: Translation) -> None:
    config.copy(f"{OPTIM}.beta1", "beta1")
    config.copy(f"{OPTIM}.beta2", "beta2")
    betas = config.get(f"{OPTIM}.betas")
    if not betas:
        return
    if not isinstance(betas, list) or len(betas) != 2:
        config.refuse(f"{OPTIM}.betas", "it should be two numbers")
    config.put(f"{OPTIM}.betas", beta1=betas[0], beta2=betas[1])


def _translate_shampoo(config: Translation) -> None:
    config.copy(f"{OPTIM}.update_period", "shampoo_every")
    start = config.get(f"{OPTIM}.start_preconditioning_step")
    if start is not None:
        config.put(f"{OPTIM}.start_preconditioning_step", shampoo_start=start or 1)  # Steps count from 1 here.
    config.one_of(f"{OPTIM}.grafting_optimizer", ["adam"], default="adam")
    config.note("as in Homespun", f"{OPTIM}.grafting_optimizer")
    config.skip(
        "it had no effect there, and Homespun takes fourth roots with relative damping",
        f"{OPTIM}.preconditioner_epsilon",
        f"{OPTIM}.exponent_override",
    )


def _translate_learning_rate(config: Translation, optimizer: str) -> None:
    key = f"{HYPER}.learning_rate"
    lr = config.number(key)
    if config.get("training.lr_finder.enabled"):
        min_lr = config.number("training.lr_finder.min_lr", 1e-7)
        max_lr = config.number("training.lr_finder.max_lr", 1)
        num_steps = config.number("training.lr_finder.num_steps", 100)
        config.put("training.lr_finder.enabled", lr_sweep=[min_lr, max_lr, num_steps])
        config.note("part of lr_sweep", "training.lr_finder.*")
        config.skip("the sweep chooses the learning rate", key)
        return

    config.skip("it is off", "training.lr_finder.*")
    if optimizer == "muon" and lr:
        # Homespun scales Muon's update of a square matrix by 0.2 * sqrt(width), to match AdamW's. Theirs does not.
        width = config.positive("model.dimensions.hidden_size", 128)
        equivalent_lr = lr / (0.2 * math.sqrt(width))
        config.put(key, lr=float(f"{equivalent_lr:.3g}"), remark="the same Muon step, on AdamW's scale")
    else:
        config.put(key, lr=lr)


def _translate_schedule(config: Translation) -> None:
    scheduler = config.one_of("training.scheduler.type", SCHEDULES, default="cosine")
    config.put("training.scheduler.type", schedule=SCHEDULES[scheduler])
    config.copy("training.scheduler.warmup_steps", "warmup", default=0)
    config.copy("training.scheduler.min_lr_ratio", "min_lr_ratio", default=0)


def _translate_devices(config: Translation) -> None:
    if config.planning and config.get("system.device") == "gpu":
        config.note("a plan is for the GPU, wherever there is one", "system.device")
    elif config.get("system.device") is not None:
        config.put("system.device", device="gpu" if config.get("system.device") == "gpu" else "cpu")
    mlx_devices = config.get("system.devices", [])
    cuda_indices = config.get("system.cuda_devices", [])
    if not config.get("system.distributed") or not (mlx_devices or cuda_indices):
        config.skip("the run is on one device", "system.distributed", "system.devices", "system.cuda_devices")
        return

    are_lists = isinstance(mlx_devices, list) and isinstance(cuda_indices, list)
    if not are_lists or not set(map(str, mlx_devices)) <= {"mlx", "gpu", "cpu"}:
        config.refuse("system.devices", "it should list mlx, gpu or cpu, and cuda_devices should list numbers")
    # There, each of these was an MLX device. Beside CUDA devices, their GPU can only mean the Mac's.
    gpu = "mlx" if cuda_indices else "gpu"
    devices = ["cpu" if name == "cpu" else gpu for name in mlx_devices]
    devices += [f"cuda:{index}" for index in cuda_indices]
    config.put("system.distributed", device=",".join(devices))
    config.note("part of device", "system.devices", "system.cuda_devices")


def _translate_memory(config: Translation) -> None:
    memory_limit = config.number("system.memory_limit")
    if memory_limit:
        unit = "MiB" if memory_limit > 1024 else "GiB"  # Their files give it in either, without saying which.
        config.put("system.memory_limit", memory_limit=f"{memory_limit:g}{unit}")

    if config.get("system.mixed_precision"):
        config.put("system.mixed_precision", precision=config.get("system.precision", "float16"))
    config.skip(
        "mixed_precision decides, and without it Homespun chooses by device",
        "system.precision",
        "system.mixed_precision",
    )

    checkpointing = config.get("system.gradient_checkpointing")
    if checkpointing is not None:
        config.put("system.gradient_checkpointing", recompute="on" if checkpointing else "auto")
    ratio_key = "system.gradient_checkpointing_ratio"
    if checkpointing and config.number(ratio_key):
        num_layers = config.number("model.dimensions.num_layers", DEFAULT_LAYERS)
        config.put(ratio_key, recompute=round(config.number(ratio_key) * num_layers))
    config.skip("it is off", ratio_key)
    config.skip(
        "the plan shards a model that does not fit; see --shard",
        "system.model_parallel*",
        "system.zero_optimization_level",
    )

    config.copy("model.attention.flash_block_size", "attention_block")
    config.note("attention is fused or blockwise either way, with the same result", "model.*.use_flash_attention")
    config.note(
        "the pattern is causal; attention_mask and attention_score choose others", "model.attention.use_flex_attention"
    )


def _translate_logging(config: Translation, accumulation: int) -> None:
    eval_every = in_steps(config.number("logging.steps.validation_interval"), accumulation)
    config.put("logging.steps.validation_interval", eval_every=eval_every)
    save_every = in_steps(config.number("logging.steps.checkpoint_interval"), accumulation)
    if save_every:
        config.put("logging.steps.checkpoint_interval", save_every=save_every)

    trackers = [tracker for tracker in ("tensorboard", "wandb") if config.get(f"logging.{tracker}")]
    for tracker in trackers:
        config.put(f"logging.{tracker}", track=trackers)
    if "wandb" in trackers:
        entity = config.get("logging.wandb_entity", "")
        project = config.get("logging.wandb_project", "homespun")
        config.put("logging.wandb_project", wandb_project=f"{entity}/{project}".removeprefix("/"))
        config.note("part of wandb_project", "logging.wandb_entity")
    if config.get("logging.log_samples"):
        config.put("logging.log_samples", sample_prompts=["The"], remark="at each validation")
    config.skip("it is off", "logging.tensorboard", "logging.wandb*", "logging.log_samples")
    config.skip("a run's folder holds its checkpoints, and metrics.jsonl has every step", "logging.*", "run_id")
