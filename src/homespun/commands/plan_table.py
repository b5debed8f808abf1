"""`homespun plan --table`: what a machine can fine-tune, for typical models and each method."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn

from homespun.commands.planning import Machine, devices_to_plan_for, plan_on, say_assumed_ram
from homespun.errors import InputError
from homespun.loading.pretrained import Pretrained
from homespun.loading.sources import MAX_DEFAULT_SEQ_LEN
from homespun.model.config import read_model_config
from homespun.model.spec import ModelSpec
from homespun.planning.plan import Plan
from homespun.results import readable
from homespun.settings.schema import Settings, flag
from homespun.settings.validation import validate_settings
from homespun.training.resolve import resolve


class Shape(NamedTuple):
    """The keys of a model's config.json that decide its cost."""

    model_type: str
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool = False
    max_position_embeddings: int = 131_072


TYPICAL_MODELS = {
    "Llama-3.2-1B": Shape("llama", 16, 2048, 8192, 32, 8, 128_256, tie_word_embeddings=True),
    "Llama-3.2-3B": Shape("llama", 28, 3072, 8192, 24, 8, 128_256, tie_word_embeddings=True),
    "Llama-3.1-8B": Shape("llama", 32, 4096, 14336, 32, 8, 128_256),
    "Qwen2.5-14B": Shape("qwen2", 48, 5120, 13824, 40, 8, 152_064),
    "Qwen2.5-32B": Shape("qwen2", 64, 5120, 27648, 40, 8, 152_064),
    "Llama-3.3-70B": Shape("llama", 80, 8192, 28672, 64, 8, 128_256),
}
ASSUMED_STEPS = 1000  # whether compiling pays depends on a run's length

# The settings that change a plan. The first go to every column, and the others only to the methods that have them.
SHARED_SETTINGS = (
    "method",
    "seq_len",
    "batch_size",
    "steps",
    "micro_batch",
    "recompute",
    "offload",
    "precision",
    "compile",
    "optimizer",
    "optimizer_bits",
    "device",
    "memory_limit",
    "shard",
    "sync_every",
)
ADAPTER_SETTINGS = ("lora_rank", "lora_targets", "lora_layers")
METHOD_SETTINGS = {"full": ("weight_storage",), "lora": ADAPTER_SETTINGS, "qlora": (*ADAPTER_SETTINGS, "quant_bits")}


@dataclass(frozen=True)
class Row:
    model: str
    method: str
    plan: Plan  # without `alternatives`


@readable
@dataclass(frozen=True)
class Table:
    """What `homespun.plan(table=True)` returns. Its field names are public, and are the keys of its --json."""

    hardware: str
    speeds_from: Literal["ratings", "measurement"]  # what the estimates of speed rest on
    rows: list[Row]


def plan_table(settings: Settings, machine: Machine) -> Table:
    methods: list[str] = [settings.method] if settings.method else list(METHOD_SETTINGS)
    _refuse_other_settings(settings, methods)
    bases = [_without_weights(name, shape) for name, shape in TYPICAL_MODELS.items()]
    devices = devices_to_plan_for(settings, machine, bases[0].model_spec)

    rows = []
    for base in bases:
        for method in methods:
            keys = (*SHARED_SETTINGS, *METHOD_SETTINGS[method])
            given = {key: value for key, value in settings.given.items() if key in keys}
            values = {"steps": ASSUMED_STEPS} | given | {"model": base.name, "method": method}
            plan, _ = plan_on(resolve(validate_settings(values), base=base), devices, machine)
            rows.append(Row(base.name, method, plan))
    if any(row.plan.offload for row in rows):
        say_assumed_ram(machine, devices)
    labels = ", ".join(dict.fromkeys(device.label for device in devices))
    return Table(hardware=labels, speeds_from="ratings" if machine.hardware else "measurement", rows=rows)


def _refuse_other_settings(settings: Settings, methods: list[str]) -> None:
    taken = [*SHARED_SETTINGS, *dict.fromkeys(key for method in methods for key in METHOD_SETTINGS[method])]
    for key in settings.given:
        if key not in taken:
            raise InputError(
                f"{key} would have no effect on this table, which has its own models and no data. "
                f"Leave it out, or leave out --table. With --table, plan takes {', '.join(map(flag, taken))}."
            )


def _without_weights(name: str, shape: Shape) -> Pretrained:
    def no_files() -> NoReturn:
        raise AssertionError("a plan without data reads neither weights nor a tokenizer")

    config = shape._asdict()
    return Pretrained(
        name=name,
        version=None,
        path=Path(name),
        config=config,
        model_spec=ModelSpec(read_model_config(config)),
        seq_len=MAX_DEFAULT_SEQ_LEN,
        read_weights=no_files,
        read_tokenizer=no_files,
        weights_exist=lambda: False,
    )
