"""What fine-tuning adds to a job: the method and its defaults, where the adapters go, and what is quantized."""

import logging
import re
from dataclasses import replace
from typing import Any

from homespun.data.kinds import DataKind
from homespun.errors import InputError, did_you_mean
from homespun.loading.adapters import Adapter
from homespun.loading.layouts import layer_and_role
from homespun.loading.pretrained import Pretrained
from homespun.model.architecture import ModelConfig
from homespun.model.config import read_model_config, trust_and_apply_pattern
from homespun.model.families.vision import IMAGES
from homespun.model.lora import LoraConfig
from homespun.model.quantization import QuantConfig
from homespun.model.spec import ModelSpec, layer_of
from homespun.optim.rules import FOR_MATRICES
from homespun.settings.finetuning_defaults import LORA_ALPHA, LORA_RANK, finetuning_defaults
from homespun.settings.run_config import RunConfig
from homespun.settings.schema import ARCHITECTURE_SETTINGS, LORA_SETTINGS, Settings
from homespun.training.checks import refuse_unused

log = logging.getLogger(__name__)

DEFAULT_QUANT_BITS = 4
MAX_TEXT_SEQ_LEN = 1024  # the default for rows that are cut from a text. A chat must fit whole, so it gets more
# The roles of the linear maps in the gated delta rule and the short convolution.
RECURRENT = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "delta_out_proj", "conv_in_proj", "conv_out_proj")


def method_defaults(settings: Settings, base: Pretrained, data_kind: DataKind) -> dict[str, Any]:
    """Choose the method, refuse what does not apply to it, and give its defaults."""
    stored_bits = _stored_bits(base)
    method = settings.method
    if method is None:
        method = "qlora" if stored_bits or settings.quant_bits else "lora"
    _check_method(settings, method, stored_bits)
    check_seq_len(settings.seq_len, base.model_spec.config, settings.model)

    seq_len = base.seq_len if data_kind.uses_chat_template else min(base.seq_len, MAX_TEXT_SEQ_LEN)
    defaults = finetuning_defaults(method, seq_len)
    if method == "qlora":
        defaults["quant_bits"] = stored_bits or DEFAULT_QUANT_BITS
    if settings.adapter:
        defaults |= _adapter_defaults(settings, settings.adapter, base)
    elif method != "full":
        defaults |= {"lora_rank": LORA_RANK, "lora_alpha": LORA_ALPHA, "lora_dropout": 0.0, "lora_targets": ["all"]}
    return defaults


def finetuned_hf_config(config: RunConfig, base: Pretrained) -> dict[str, Any]:
    """The base's config.json, with the run's attention pattern and image size."""
    eos_id = base.tokenizer.eos_id if config.attention_mask else 0  # only a mask needs it, and it reads the tokenizer
    hf_config = trust_and_apply_pattern(base.config, config, eos_id)
    image_grid = base.model_spec.config.image_grid
    if image_grid and config.image_max_pixels:
        return hf_config | {IMAGES: image_grid.limit_processor(hf_config[IMAGES], config.image_max_pixels)}
    return hf_config


def finetuned_model_spec(config: RunConfig, base: Pretrained, hf_config: dict[str, Any]) -> ModelSpec:
    full = ModelSpec(read_model_config(hf_config), train_tower=config.train_vision)
    if full.plain != base.model_spec.plain:
        raise InputError(
            f"attention_score cannot add, drop or resize the relative bias of {config.model}, "
            "because that bias is one of the model's weights."
        )
    if config.method == "full":
        return full
    return replace(full, lora=_lora_config(config, full), quantized=_quantized_modules(config, base))


def _stored_bits(base: Pretrained) -> int | None:
    """The bits of a quantized checkpoint's linear layers."""
    if base.base:  # a run's adapters are merged into its base, which leaves nothing quantized
        return None
    for module, quant_config in base.model_spec.quantized.items():
        if "_proj" in module:
            return quant_config.bits
    return None


def _check_method(settings: Settings, method: str, stored_bits: int | None) -> None:
    fixed = (*ARCHITECTURE_SETTINGS, "tokenizer", "vocab_size", "special_tokens")
    refuse_unused(settings, fixed, f"{settings.model} has its own architecture and tokenizer")
    refuse_unused(settings, ["init"], f"{settings.model} has its own weights. To start afresh, pass --from-scratch")
    if method == "full":
        refuse_unused(settings, (*LORA_SETTINGS, "quant_bits"), "method is full")
    elif settings.optimizer in FOR_MATRICES or settings.weight_storage != "float32":
        raise InputError(
            f"muon, shampoo and weight_storage are for whole matrices, and method is {method}. Use --method full."
        )
    if method == "lora":
        refuse_unused(settings, ["quant_bits"], "method is lora; use --method qlora")
    if settings.quant_bits not in (None, 4, 8, stored_bits):
        raise InputError(f"quant_bits cannot be {settings.quant_bits}: it should be 4 or 8.")


def check_seq_len(seq_len: int | None, model_config: ModelConfig, model: str) -> None:
    if not seq_len or seq_len <= model_config.context:
        return
    if model_config.library:  # its positions may be a learned table, which has no rows beyond the context
        raise InputError(f"seq_len is {seq_len}, and {model} has {model_config.context} positions.")
    log.warning(f"seq_len {seq_len} is beyond the {model_config.context} positions that the model was trained on.")


def _adapter_defaults(settings: Settings, name: str, base: Pretrained) -> dict[str, Any]:
    refuse_unused(settings, ["lora_targets", "lora_layers"], "the adapter has its own")
    lora = Adapter.open(name, base.model_spec).lora
    fixed = {"lora_rank": lora.rank, "lora_alpha": lora.alpha}
    for key, value in fixed.items():
        if getattr(settings, key) not in (None, value):
            raise InputError(f"{key} is {getattr(settings, key)}, but the adapter {name} has {value}.")
    return fixed | {"lora_dropout": lora.dropout}


def _lora_config(config: RunConfig, model_spec: ModelSpec) -> LoraConfig:
    dropout = config.lora_dropout or 0.0
    if config.adapter:
        adapter = Adapter.open(config.adapter, model_spec)
        adapter.require_fit(model_spec)
        return replace(adapter.lora, dropout=dropout)
    assert config.lora_rank and config.lora_alpha
    return LoraConfig(config.lora_rank, config.lora_alpha, dropout, _lora_modules(config, model_spec))


def _lora_modules(config: RunConfig, model_spec: ModelSpec) -> tuple[str, ...]:
    """The linear layers that `lora_targets` and `lora_layers` select, in the model's order."""
    num_layers = model_spec.config.num_layers
    first_layer = num_layers - (config.lora_layers or num_layers)
    if first_layer < 0:
        raise InputError(f"lora_layers is {config.lora_layers}, but the model has {num_layers} layers.")

    def is_candidate(module: str) -> bool:
        return config.train_vision if model_spec.in_tower(module) else layer_of(module) >= first_layer

    candidates = [module for module in model_spec.linears if is_candidate(module)]
    roles = {module: layer_and_role(model_spec.config, module)[1] for module in candidates}
    groups = _target_groups(roles)
    chosen = set()
    for target in config.lora_targets or [""]:
        if not groups.get(target):
            names = ", ".join(dict.fromkeys(module.rpartition(".")[2] for module in candidates))
            words = [word for word, modules in groups.items() if modules]
            kinds = ", ".join(word for word in ("all", "attention", "mlp", "experts") if word in words)
            raise InputError(f"lora_targets has no {target!r}.{did_you_mean(target, words)} Use {kinds} or {names}.")
        chosen.update(groups[target])
    _warn_of_missed_mixers(roles, chosen)
    return tuple(module for module in candidates if module in chosen)


def _target_groups(roles: dict[str, str | None]) -> dict[str, list[str]]:
    """The modules that each word in `lora_targets` stands for. `q` is short for `q_proj`.

    `roles` has each module's role in our own decoder, so that a Llama's words also find LFM2's `w1` and `out_proj`.
    """
    modules = list(roles)
    attention = [
        module for module in modules if re.search("attn|attention|mixer", module) or roles[module] in RECURRENT
    ]
    groups = {
        "all": modules,
        "all-linear": modules,  # peft's word for it
        "attention": attention,
        "mlp": [module for module in modules if module not in attention],
        "experts": [module for module in modules if ".experts." in module],
    }
    for module in modules:
        last_name = module.rpartition(".")[2]
        names = {last_name, roles[module] or last_name}
        for word in names | {name.removesuffix("_proj") for name in names}:
            groups.setdefault(word, []).append(module)
    return groups


def _warn_of_missed_mixers(roles: dict[str, str | None], chosen: set[str]) -> None:
    """A list of targets that was written for a Llama names none of the matrices in most of a hybrid's layers."""
    recurrent = [module for module, role in roles.items() if role in RECURRENT]
    if recurrent and chosen.isdisjoint(recurrent) and any(".self_attn." in module for module in chosen):
        log.warning(
            "lora_targets adapts attention, but not what takes its place in %d layers. To adapt that too, add %s.",
            len({layer_of(module) for module in recurrent}),
            ", ".join(dict.fromkeys(module.rpartition(".")[2] for module in recurrent)),
        )


def _quantized_modules(config: RunConfig, base: Pretrained) -> dict[str, QuantConfig]:
    """A quantized checkpoint stays as it is stored, unless other bits are asked for. A vision tower is left alone."""
    model_spec = base.model_spec
    stored = {} if base.base else dict(model_spec.quantized)
    if config.method != "qlora":
        return stored
    assert config.quant_bits

    input_sizes = {
        module: linear.inputs
        for module, linear in model_spec.linears.items()
        if not linear.flipped and not model_spec.in_tower(module)
    }
    stored_bits = next((stored[module].bits for module in input_sizes if module in stored), None)
    if config.quant_bits == stored_bits:
        return stored

    quantized = {}
    for module, inputs in input_sizes.items():
        if inputs % 64 == 0:  # MLX's default group size
            quantized[module] = QuantConfig(config.quant_bits, group=64)
        elif inputs % 32 == 0:  # the smallest that it has
            quantized[module] = QuantConfig(config.quant_bits, group=32)
    if not quantized:
        raise InputError(f"qlora needs linear layers whose rows divide into groups of 32, and {config.model} has none.")
    return stored | quantized
