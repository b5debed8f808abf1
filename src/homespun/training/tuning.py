"""What fine-tuning adds to a job: the method's defaults, the adapters, and a chat template that can be learned."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from homespun.data.template import ChatTemplate, plain_template
from homespun.data.vocabulary import END_TOKENS, Vocabulary
from homespun.errors import InputError
from homespun.model.adapters import TARGETS, Lora
from homespun.model.network import Network
from homespun.model.packing import Packing
from homespun.model.shape import read_shape, with_pattern
from homespun.optim.rules import FOR_MATRICES
from homespun.runs.adapters import Adapter
from homespun.runs.models import Model
from homespun.settings.presets import tuning_defaults
from homespun.settings.reading import suggestion
from homespun.settings.schema import ADAPTER, SHAPE, Settings
from homespun.training.checks import refuse_unused

log = logging.getLogger(__name__)


def method_defaults(given: Settings, base: Model, chat: bool) -> dict[str, Any]:
    stored = next((packing.bits for module, packing in base.network.packed.items() if "_proj" in module), None)
    stored = None if base.base else stored  # a run's adapters are merged, which leaves nothing packed
    method = given.method or ("qlora" if stored or given.quant_bits else "lora")
    refuse_unused(
        given, (*SHAPE, "tokenizer", "vocab_size", "special_tokens"), f"{given.model} has its own shape and tokenizer"
    )
    if method == "full":
        refuse_unused(given, (*ADAPTER, "quant_bits"), "method is full")
    elif given.optimizer in FOR_MATRICES or given.weight_storage != "float32":
        raise InputError(
            f"muon, shampoo and weight_storage are for whole matrices, and method is {method}. Use --method full."
        )
    elif method == "lora":
        refuse_unused(given, ("quant_bits",), "method is lora; use --method qlora")
    if given.quant_bits not in (None, 4, 8, stored):
        raise InputError(f"quant_bits cannot be {given.quant_bits}: it should be 4 or 8.")
    if given.seq_len and given.seq_len > base.network.shape.context:
        log.warning(
            "seq_len %d is beyond the %d positions that the model was trained on.",
            given.seq_len,
            base.network.shape.context,
        )
    defaults = tuning_defaults(method, chat, base.seq_len, given.optimizer) | (
        {"quant_bits": stored or 4} if method == "qlora" else {}
    )
    if given.adapter:
        refuse_unused(given, ("lora_targets", "lora_layers"), "the adapter has its own")
        lora = Adapter.open(given.adapter).lora
        found = {"lora_rank": lora.rank, "lora_alpha": lora.alpha}
        for key in (key for key, value in found.items() if getattr(given, key) not in (None, value)):
            raise InputError(f"{key} is {getattr(given, key)}, but the adapter {given.adapter} has {found[key]}.")
        return defaults | found | {"lora_dropout": lora.dropout}
    if method != "full":
        rank = given.lora_rank or 8
        defaults |= {"lora_rank": rank, "lora_alpha": 2.0 * rank, "lora_dropout": 0.0, "lora_targets": list(TARGETS)}
    return defaults


def tuned_config(settings: Settings, base: Model) -> dict[str, Any]:
    return with_pattern(base.config, settings, base.vocabulary.end if settings.attention_mask else 0)


def tuned_network(settings: Settings, base: Model) -> Network:
    whole = Network(read_shape(tuned_config(settings, base)))
    if whole.plain != base.network.plain:
        raise InputError(
            f"attention_score cannot add, drop or resize the relative bias of {settings.model}: it is weights."
        )
    if settings.method == "full":
        return whole
    # A quantised checkpoint stays as it is stored, unless other bits are asked for.
    packed = {} if base.base else dict(base.network.packed)
    layers = {name.removesuffix(".weight"): spec for name, spec in whole.plain.items() if spec.role == "matrix"}
    stored = next((packed[module].bits for module in layers if module in packed), None)
    if settings.method == "qlora" and settings.quant_bits != stored:
        groups = {
            module: next((size for size in (64, 32) if spec.dims[1] % size == 0), 0) for module, spec in layers.items()
        }
        if not any(groups.values()):
            raise InputError(
                f"qlora needs matrices whose rows divide into groups of 32, and {settings.model} has none."
            )
        packed |= {module: Packing(settings.quant_bits, group) for module, group in groups.items() if group}
    if settings.adapter:
        adapter = Adapter.open(settings.adapter)
        adapter.require_fit(whole)
        return Network(whole.shape, replace(adapter.lora, dropout=settings.lora_dropout), packed)
    targets = _targets(settings.lora_targets)
    first = whole.shape.layers - (settings.lora_layers or whole.shape.layers)
    if first < 0:
        raise InputError(f"lora_layers is {settings.lora_layers}, but the model has {whole.shape.layers} layers.")
    modules = tuple(
        module for module in layers if int(module.split(".")[2]) >= first and module.rpartition(".")[2] in targets
    )
    return Network(whole.shape, Lora(settings.lora_rank, settings.lora_alpha, settings.lora_dropout, modules), packed)


def _targets(words: list[str]) -> set[str]:
    groups = {"all": TARGETS, "all-linear": TARGETS, "attention": TARGETS[:4], "mlp": TARGETS[4:]}
    groups |= {name: (target,) for target in TARGETS for name in (target, target.removesuffix("_proj"))}
    for word in words or [""]:
        if word not in groups:
            raise InputError(
                f"lora_targets has no {word!r}.{suggestion(word, groups)} "
                f"Use all, attention, mlp or {', '.join(TARGETS)}."
            )
    return {target for word in words for target in groups[word]}


def chat_vocabulary(settings: Settings, vocabulary: Vocabulary, frozen_base: Model | None) -> Vocabulary:
    """The vocabulary with the template that training uses, and with that template's stop as its end token."""
    source = settings.chat_template
    if source not in (None, "plain"):
        try:
            vocabulary = vocabulary.but(chat_template=Path(str(source)).read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeError) as error:
            raise InputError(f"chat_template: cannot read {source} ({error}).") from None
    elif source == "plain" or not vocabulary.template:
        vocabulary = vocabulary.but(chat_template=plain_template(vocabulary))
    stop = ChatTemplate(vocabulary).stop
    if frozen_base and stop in (blank := _untrained_tokens(frozen_base)):
        names = (vocabulary.config["eos_token"], *END_TOKENS)
        end = next((name for name in names if vocabulary.specials.get(name, stop) not in blank), None)
        problem = (
            f"The model has never learned {vocabulary.decode([stop], special=True)}, and LoRA cannot teach it a token"
        )
        if source or end is None:
            raise InputError(f"{problem}. Use --method full, or a --chat-template with another stop token.")
        log.warning("%s, so its chat template is not used.", problem)
        return vocabulary.but(chat_template=plain_template(vocabulary), eos_token=end)
    return vocabulary.but(eos_token=vocabulary.decode([stop], special=True))


def _untrained_tokens(base: Model) -> set[int]:
    """Special tokens whose rows in the head are zero or copies of another row, so that no input can single them out."""
    spare = range(base.vocabulary.size, base.network.shape.vocab_size)
    ids = np.array([*base.vocabulary.specials.values(), *spare][:2048])
    rows = base.rows(base.network.head, ids)
    lengths = np.linalg.norm(rows, axis=1)
    unit = rows / np.maximum(lengths, 1e-12)[:, None]
    likeness = unit @ unit.T - 2 * np.eye(len(ids))
    return set(ids[(likeness.max(1) > 0.999) | (lengths < 1e-6)].tolist())
