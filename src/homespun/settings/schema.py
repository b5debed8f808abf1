"""Every setting, declared once. Each is a YAML key, a flag and a keyword argument.

The descriptions below are the text of `--help` and of docs/settings.md. Run `make docs` after changing one.
"""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

from homespun.settings.value_types import (
    Bytes,
    BytesOrZero,
    CommaList,
    Count,
    Numbers,
    PositiveNumbers,
    TextList,
    Trackers,
    native_path,
    parse_count,
    split_commas,
)

# The ways to say how long a run is. A run has exactly one of them.
LENGTH_SETTINGS = ("steps", "epochs", "tokens", "minutes")

# These change a preset's architecture, so they are refused for a model that has a config.json of its own.
ARCHITECTURE_SETTINGS = (
    "layers",
    "width",
    "mlp_width",
    "heads",
    "kv_heads",
    "tie_embeddings",
    "attention_bias",
    "mlp_bias",
    "rope_theta",
    "rope_scaling",
    "rope_factor",
    "head_dim",
    "norm_eps",
)

# These apply only to LoRA and QLoRA, only to vision-language models, and only to Shampoo. Other runs refuse them.
LORA_SETTINGS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_targets", "lora_layers", "adapter")
VISION_SETTINGS = ("image_max_pixels", "train_vision", "image_cache")
SHAMPOO_SETTINGS = ("shampoo_block", "shampoo_every", "shampoo_start")

# The next three groups do not change what a run computes, beyond rounding, so a resumed run may change them.
# Where the run is computed, and how it trades speed against memory:
PLACEMENT_SETTINGS = (
    "device",
    "precision",
    "micro_batch",
    "recompute",
    "offload",
    "memory_limit",
    "compile",
    "attention_block",
    "image_cache",
    "hosts",
    "host_index",
    "shard",
)
# How often it validates, saves and reports, and how it recovers from a lost process:
REPORTING_SETTINGS = (
    "eval_every",
    "save_every",
    "sample_prompts",
    "peer_timeout",
    "reward_timeout",
    "restarts",
    "profile",
    "track",
    "wandb_project",
)
# Permissions that hold for one command only. So neither a run's config.yaml nor a run that continues it opens a port:
PER_COMMAND_SETTINGS = ("overwrite", "force", "trust_remote_code", "machines", "listen")

# The sections of `--help` and of the settings page. Each starts at the setting named here and ends at the next one.
_FIRST_IN_SECTION = {
    "name": "Model",
    "attention_mask": "Attention",
    "method": "Fine-tuning",
    "objective": "Objective",
    "image_max_pixels": "Images",
    "data": "Data",
    "steps": "Length",
    "optimizer": "Optimizer",
    "device": "Machine",
    "machines": "Cluster",
    "overwrite": "Run",
}

# The value is one of a few words, in any letter case.
_CASE_INSENSITIVE = (
    "init",
    "rope_scaling",
    "method",
    "objective",
    "train_on",
    "optimizer",
    "schedule",
    "weight_storage",
    "precision",
    "offload",
    "compile",
)
# The value is a number, or `auto`, which is the same as leaving it unset.
_NUMBER_OR_AUTO = ("micro_batch", "memory_limit", "eval_every", "save_every")

# File systems allow 255 bytes in a name. This leaves room for suffixes such as `.old-1` and `-lr.png`.
_MAX_NAME_BYTES = 200


Method = Literal["full", "lora", "qlora"]
ObjectiveName = Literal["sft", "dpo", "orpo", "simpo", "kto", "grpo", "distill"]
OptimizerName = Literal["adamw", "muon", "shampoo", "lion", "adam", "sgd"]
ScheduleName = Literal["cosine", "linear", "constant", "wsd", "rising"]


def setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default=default, description=description, **limits)


def derived(description: str, **limits: Any) -> Any:
    """A setting whose default depends on the model and the data. It is None here, and filled in in `RunConfig`."""
    return setting(None, description, **limits)


class Settings(BaseModel):
    """The settings as the user gave them, checked one by one. `RunConfig` is the same with the defaults resolved."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    # Model
    name: str | None = derived(
        "The run's name, which is its folder under runs/. The default is made from the model and the data."
    )
    model: str = setting(
        "2m",
        "A preset to pretrain (2m, 10m, 30m, 124m, 350m, 1b), or a model to fine-tune: a Hugging Face id, "
        "a folder or one of your runs.",
    )
    continue_from: str | None = setting(
        None,
        "One of your runs to train further, as a new run. This takes over its weights or adapter, its optimizer state, "
        "its settings and its place in the data. A length counts from where it stopped.",
    )
    from_scratch: bool = setting(
        False, "Pretrain the model's architecture from random weights. The model may then be just a config.json."
    )
    init: Literal["random", "bigram"] | None = derived(
        "A preset's initial weights: random, or bigram, which fits the embedding and the output head to the data's "
        "bigram counts. The default is bigram, unless the two are tied."
    )
    layers: int | None = derived("The number of decoder layers.", gt=0)
    width: int | None = derived("The hidden size, which is the width of the residual stream.", gt=0)
    mlp_width: int | None = derived("The intermediate size of the MLP.", gt=0)
    heads: int | None = derived("The number of attention heads.", gt=0)
    kv_heads: int | None = derived(
        "The number of key and value heads. Fewer than there are heads gives grouped-query attention (GQA).", gt=0
    )
    head_dim: int | None = setting(
        None, "The size of each attention head. The default is width / heads.", gt=0, multiple_of=2
    )
    norm_eps: float = setting(1e-5, "The epsilon of each RMSNorm.", gt=0)
    tie_embeddings: bool | None = derived("Share one matrix between the input embedding and the output head.")
    attention_bias: bool | None = derived("Add biases to the attention projections.")
    mlp_bias: bool | None = derived("Add biases to the MLP projections.")
    rope_theta: float | None = derived("The base of the rotary position embedding (RoPE).", gt=1)
    rope_scaling: Literal["linear", "llama3", "yarn"] | None = setting(
        None, "How RoPE is scaled for a longer context: linear, llama3 or yarn."
    )
    rope_factor: float | None = setting(None, "The factor by which RoPE scaling extends the context.", ge=1)

    # Attention
    attention_mask: str | None = setting(
        None,
        "Which tokens each token attends to: window(N) for a sliding window, first(N), prefix(N), documents or "
        "blocks(SIZE, RECENT, STRIDE). Combine them with and, or, not. The default is causal.",
    )
    attention_score: str | None = setting(
        None, "Changes to the attention scores, applied in the order listed: alibi, relative(N) or softcap(CAP)."
    )
    attention_code: str | None = setting(
        None, "A Python file with your own mask and score functions, for the attention mask and score to name."
    )
    attention_block: int = setting(
        128, "The block size of block-sparse attention, in tokens. Blocks that are wholly masked are skipped.", ge=8
    )

    # Fine-tuning
    method: Method | None = derived(
        "How to fine-tune: lora, qlora (LoRA on a quantized model) or full. "
        "The default is lora, or qlora for a model that is already quantized."
    )
    lora_rank: int | None = derived("The rank of each LoRA adapter. Default: 8.", gt=0)
    lora_alpha: float | None = derived(
        "LoRA's alpha. An adapter's output is scaled by alpha / rank. Default: 16 at any rank.", gt=0
    )
    lora_dropout: float | None = derived("The dropout probability on each adapter's input. Default: 0.", ge=0, lt=1)
    lora_targets: CommaList | None = derived(
        "The target modules that get adapters: all, attention, mlp, experts, or names such as q_proj. Default: all."
    )
    lora_layers: int | None = setting(None, "Put adapters on only the last N layers.", gt=0)
    adapter: str | None = setting(None, "A peft or mlx-lm adapter to continue training.")
    quant_bits: int | None = derived(
        "The bits of each quantized weight in QLoRA: 4 or 8. Default: 4, or the bits of an already quantized model."
    )

    # Objective
    objective: ObjectiveName | None = derived(
        "What to learn from: sft (next-token prediction); dpo, orpo or simpo (pairs of a chosen and a rejected "
        "answer); kto (answers labelled good or bad); grpo (rewards); or distill (a teacher). "
        "The default follows from the data, reward and teacher."
    )
    beta: float | None = derived(
        "As in TRL: the strength of the preference term, or in GRPO the weight of the KL penalty. "
        "In distillation, 0 is the forward KL and 1 the reverse.",
        ge=0,
    )
    nll_weight: float | None = derived(
        "DPO and SimPO add this times the chosen answers' next-token loss, which keeps them likely. Default: 0.", ge=0
    )
    simpo_gamma: float | None = derived("The margin that SimPO wants between the two answers. Default: 0.5.", ge=0)
    desirable_weight: float | None = derived("KTO's weight on the loss of a good answer. Default: 1.", gt=0)
    undesirable_weight: float | None = derived("KTO's weight on the loss of a bad answer. Default: 1.", gt=0)
    reward: CommaList = setting(
        [], "GRPO's reward functions: exact, contains, number, json, or FILE.py:NAME with TRL's reward signature."
    )
    reward_weights: Numbers = setting([], "A weight for each entry of reward. By default each has the weight 1.")
    reward_timeout: float = setting(
        300.0, "The seconds that a reward function may take for a step's or a validation's answers.", gt=0
    )
    group_size: int | None = derived("The number of answers that GRPO samples for each prompt. Default: 8.", ge=2)
    max_new_tokens: int | None = derived(
        "The most tokens in an answer that is sampled for training. Default: 256.", gt=0
    )
    temperature: float | None = derived("The temperature at which answers are sampled for training. Default: 1.", gt=0)
    teacher: str | None = setting(None, "The model to distill from: a Hugging Face id, a folder or one of your runs.")
    teacher_top_k: int | None = derived(
        "How many of the teacher's likeliest tokens are matched at each position. The rest count as one. Default: 32.",
        gt=0,
    )
    on_policy: bool | None = derived(
        "Distill on answers that the student samples, and not on the data's. Default: if the rows have no answers."
    )

    # Images
    image_max_pixels: Count | None = setting(
        None,
        "The most pixels that an image may have after resizing and tiling. Fewer pixels make fewer image tokens. "
        "The default is the model's own.",
        gt=0,
    )
    train_vision: bool = setting(False, "Train the vision tower (the image encoder) too. Otherwise it is frozen.")
    image_cache: BytesOrZero = setting(
        10**10,
        "Disk space for caching a frozen vision tower's outputs between epochs, in bytes or as in 10GB. "
        "0 turns the cache off.",
        ge=0,
    )

    # Data
    data: TextList = setting(
        [],
        "The training data: files, folders, globs, or a Hugging Face dataset as hf:owner/name[:subset[:split]]. "
        "Without it, the run trains on a built-in demo text.",
    )
    mix: PositiveNumbers = setting([], "A sampling weight for each entry of the data, as in 3,1.")
    max_rows: Count | None = setting(None, "Read only the first N rows of each file.", gt=0)
    hub_tokens: Count | None = setting(
        None,
        "Roughly how many tokens of a Hugging Face dataset to download. The default is as many as the run needs.",
        gt=0,
    )
    val_data: TextList = setting([], "The validation data. Without it, a small part of the training data is held out.")
    val_tokens: Count = setting(1_000_000, "The most tokens that one validation scores.", gt=0)
    skip_bad_rows: bool = setting(False, "Skip and count the rows that cannot be parsed, instead of stopping.")
    columns: CommaList = setting(
        [], "The names of your data's columns, if not the usual ones, as in prompt=ask,completion=reply or text=body."
    )
    chat_template: str | None = setting(
        None, "A Jinja chat template file, or plain for a simple built-in template. The default is the model's own."
    )
    parse_special_tokens: bool = setting(
        False,
        "Read special tokens that the data spells out, such as <|im_start|>, as those tokens and not as text. "
        "Use it for data to which a chat template has been applied already.",
    )
    train_on: Literal["answers", "last", "all"] = setting(
        "answers",
        "Which tokens of a chat count in the loss: answers (every assistant message), last (the last one only) "
        "or all (the prompts too).",
    )
    tokenizer: str | None = setting(
        None,
        "The tokenizer to pretrain with: a folder, a Hugging Face id, or bytes for one token per byte. "
        "Without it, a BPE tokenizer is trained on the data.",
    )
    vocab_size: int | None = derived("The vocabulary size of the BPE tokenizer that is trained.", gt=256)
    special_tokens: CommaList = setting(
        [], "The tokenizer's special tokens (bos, eos, pad and others), as in bos=<s>,eos=</s>."
    )

    # Length
    steps: Count | None = setting(None, "Train for this many optimizer steps.", gt=0)
    epochs: float | None = setting(
        None,
        "Train for this many epochs. The default length is one epoch, or up to five for a fine-tune on little data.",
        gt=0,
    )
    tokens: Count | None = setting(None, "Train on this many tokens, such as 200M.", gt=0)
    minutes: float | None = setting(
        None, "Train for this many minutes. The learning rate schedule then follows the clock.", gt=0
    )
    start_step: int = setting(
        0, "Start this many steps into the schedule and the data, to continue another tool's run.", ge=0
    )
    patience: int | None = setting(
        None, "Early stopping: stop after this many validations in a row without improvement.", gt=0
    )
    min_delta: float = setting(
        0.0, "The smallest drop in validation loss that early stopping counts as an improvement.", ge=0
    )
    seq_len: int | None = derived(
        "The sequence length (context length): the tokens in a row of text, or the most tokens in a chat.", ge=2
    )
    batch_size: int | None = derived(
        "The global batch size: the rows of text, or the chats, in one optimizer step over all devices. "
        "It is split into micro-batches that fit in memory.",
        gt=0,
    )

    # Optimizer
    optimizer: OptimizerName | None = derived(
        "muon, shampoo, adamw, adam, lion or sgd. The default is muon for pretraining and adamw for fine-tuning. "
        "Muon and Shampoo update the layers' matrices, and leave the other tensors to AdamW."
    )
    lr: float | None = derived("The peak learning rate. Muon and Shampoo take it on the same scale as AdamW.", gt=0)
    embedding_lr_ratio: float = setting(
        1.0,
        "The learning rate of the embedding and the output head, as a multiple of lr. "
        "Pretraining with Muon uses 2, or 0.5 after the bigram init.",
        gt=0,
    )
    lr_sweep: PositiveNumbers = setting(
        [], "Run a learning rate sweep over LOWEST,HIGHEST,STEPS first, and train at the rate that it suggests."
    )
    schedule: ScheduleName | None = derived(
        "The learning rate schedule: cosine, linear, constant or wsd (warmup, stable, decay). "
        "find-lr uses rising for its sweep."
    )
    warmup: float | None = derived("The number of warmup steps, or if below 1, the fraction of the run.", ge=0)
    min_lr_ratio: float = setting(0.02, "The learning rate of the last step, as a fraction of lr.", ge=0, le=1)
    weight_decay: float | None = derived(
        "Weight decay, applied to matrices only. adam and sgd add it to the gradient, as an L2 penalty.", ge=0
    )
    beta1: float = setting(
        0.9, "The decay of AdamW's first moment. Pretraining with Muon derives it from the run's length.", ge=0, lt=1
    )
    beta2: float | None = derived("The decay of AdamW's second moment.", ge=0, lt=1)
    eps: float = setting(1e-8, "AdamW's epsilon, which is added to the square root of the second moment.", gt=0)
    momentum: float | None = setting(
        None, "The momentum of SGD (default 0.9) and of Muon (default 0.85 to 0.95, by the run's length).", ge=0, lt=1
    )
    nesterov: bool | None = setting(None, "Use Nesterov momentum. Default: on for Muon, off for SGD.")
    shampoo_block: int = setting(
        256, "Shampoo splits a matrix into blocks of at most this size, each with its own preconditioners.", ge=2
    )
    shampoo_every: int = setting(20, "The number of steps between updates of Shampoo's inverse roots.", gt=0)
    shampoo_start: int = setting(1, "The first step that Shampoo preconditions. Earlier steps use AdamW.", gt=0)
    average: float = setting(
        0.0,
        "The decay of an exponential moving average (EMA) of the weights, such as 0.99. "
        "Validation, generation and export then use the average. 0 turns it off.",
        ge=0,
        lt=1,
    )
    grad_clip: float = setting(1.0, "Gradient clipping: the largest gradient norm allowed. 0 turns it off.", ge=0)
    weight_storage: Literal["float32", "bfloat16"] = setting(
        "float32",
        "How trained matrices are stored: float32, or bfloat16 to save memory. "
        "bfloat16 also keeps the rounding error, so small updates are not lost.",
    )
    optimizer_bits: Annotated[Literal[8, 32], BeforeValidator(parse_count)] = setting(
        32, "The bits of each value of optimizer state: 32, or 8 for an 8-bit optimizer in a quarter of the memory."
    )
    seed: int = setting(0, "The random seed of the initial weights and of the order of the data.", ge=0, lt=2**63)

    # Machine
    device: str = setting(
        "auto",
        "Where to train: auto, or gpu for any GPU; cpu, cuda:N or mps on PyTorch; mlx or mlx:cpu on MLX. "
        "A list such as cuda:0,cuda:1 trains on all of them.",
    )
    precision: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", "Mixed precision: the dtype of the matrix multiplications. One of auto, float32, bfloat16 or float16."
    )
    micro_batch: int | None = setting(
        None,
        "The rows in one forward and backward pass. Gradient accumulation adds micro-batches up to the batch size, "
        "so this changes speed and memory, not the result. The default is chosen to fit.",
        gt=0,
    )
    recompute: Literal["auto", "on", "off"] | Annotated[int, Field(ge=0)] = setting(
        "auto",
        "Gradient checkpointing, which saves memory by recomputing activations in the backward pass: "
        "auto, on, off or a number of layers.",
    )
    offload: Literal["auto", "on", "off"] = setting(
        "auto",
        "Keep frozen layers, saved activations and optimizer state off the device, in RAM or on disk: auto, on or off. "
        "auto offloads only if nothing else fits, and on offloads all that can be. The result is the same.",
    )
    memory_limit: Bytes | None = setting(
        None, "The most memory to use, such as 8GB. The default is what the device holds without swapping."
    )
    compile: Literal["auto", "on", "off"] = setting(
        "auto",
        "Use torch.compile or mx.compile: auto, on or off. auto compiles if the run is long enough to gain. "
        "On a Mac's GPU, MLX always compiles the update. It never compiles a pass over chats.",
    )
    eval_every: int | None = setting(
        None, "The number of steps between validations. 0 validates only at the end, and not before a fine-tune.", ge=0
    )
    save_every: int | None = setting(
        None, "The number of steps between checkpoints. The default saves every 30 seconds or less often.", gt=0
    )
    sample_prompts: TextList = setting([], "Prompts to generate from at each validation, to watch the model learn.")
    profile: bool = setting(False, "Profile the operators of one step, and write the trace to the run's profile/.")
    track: Trackers = setting([], "Also log the metrics to tensorboard, wandb or both.")
    wandb_project: str = setting("homespun", "The Weights & Biases project, as PROJECT or ENTITY/PROJECT.")

    # Cluster
    machines: int | None = setting(
        None,
        "Train on several machines: print a `homespun join` line for the others, and start when this many are ready, "
        "counting this one. More may join later.",
        ge=1,
        le=256,
    )
    listen: str | None = setting(
        None,
        "The IP:PORT at which other machines join. The default is this machine's address on the local network, "
        "and port 29500 if that is free.",
    )
    hosts: CommaList = setting(
        [],
        "Train on a fixed list of machines (multi-node), each with its own command and data. "
        "Give the same IP:PORT,IP:PORT list on each of them.",
    )
    host_index: int | None = setting(None, "This machine's position in the list of hosts, counting from 0.", ge=0)
    sync_every: int = setting(
        1,
        "DiLoCo, for slow networks: each device takes this many steps by itself between synchronizations. "
        "A value above 1 changes the result.",
        gt=0,
    )
    shard: bool = setting(
        False,
        "Use FSDP to shard the weights, gradients and optimizer state over PyTorch devices, "
        "even if the model fits on each.",
    )
    peer_timeout: float = setting(60.0, "The seconds of silence after which another process counts as lost.", ge=2)
    restarts: int = setting(5, "How many times the run restarts by itself after a lost process or a GPU fault.", ge=0)

    # Run
    overwrite: bool = setting(False, "Start over instead of resuming. The old run is renamed, not deleted.")
    force: bool = setting(False, "Train even if the plan says that the run does not fit.")
    trust_remote_code: bool = setting(
        False, "Allow the Python code that comes with the model, or with a run that this machine joins, to run."
    )

    @field_validator("*", mode="before")
    @classmethod
    def _normalize(cls, value: Any, info: ValidationInfo) -> Any:
        """Bring the spellings of YAML, of flags and of Python to one form, before the types are checked."""
        name = str(info.field_name)
        is_switch = cls.model_fields[name].annotation in (bool, bool | None)
        if isinstance(value, bool) and not is_switch:
            # YAML reads `on` and `off` as booleans. Turning them back into words also makes them fail where a number
            # belongs, instead of passing as 1 and 0.
            return "on" if value else "off"
        if name == "device" and isinstance(value, str | list | tuple):
            return ",".join(split_commas(value)).lower()
        if name in _CASE_INSENSITIVE and isinstance(value, str):
            return value.strip().lower()
        if name in _NUMBER_OR_AUTO and value == "auto":
            return None
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return value

    @field_validator("data", "val_data")
    @classmethod
    def _check_paths(cls, paths: list[str]) -> list[str]:
        return [native_path(path) for path in paths]

    @field_validator("model", "continue_from", "teacher", "tokenizer", "adapter", "chat_template", "attention_code")
    @classmethod
    def _check_path(cls, path: str | None) -> str | None:
        return None if path is None else native_path(path)

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str | None) -> str | None:
        """The name must be a valid folder name on every system, so that a run can be copied between them."""
        if name is None:
            return None
        if not name or name != name.strip(" ."):
            raise ValueError("a run's name cannot be empty, or start or end with a dot or a space")
        if not name.isprintable() or set(name) & set('/\\:*?"<>|'):
            raise ValueError("a run's name is one folder, so it cannot have control characters or / \\ : * ? \" < > |")
        if re.fullmatch(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", name.lower()):
            raise ValueError("Windows reserves that name for a device")
        if len(name.encode()) > _MAX_NAME_BYTES:
            raise ValueError(f"a run's name can have at most {_MAX_NAME_BYTES} bytes")
        return name

    @property
    def given(self) -> dict[str, Any]:
        """The settings that were set, as opposed to left at their defaults."""
        return self.model_dump(include=self.model_fields_set)

    def replace(self, **changes: Any) -> Self:
        """A copy with these changes, which are validated like any other value."""
        return self.model_validate(self.given | changes)


def sections() -> dict[str, list[str]]:
    """The names of all settings in their declared order, under the title of their section."""
    by_title: dict[str, list[str]] = {}
    for name in Settings.model_fields:
        if name in _FIRST_IN_SECTION:
            section = by_title.setdefault(_FIRST_IN_SECTION[name], [])
        section.append(name)
    return by_title


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
