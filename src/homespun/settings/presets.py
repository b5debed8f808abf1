"""The preset models, and pretraining's defaults, which follow from a model's size and a run's length.

The learning rates, batch sizes and decays were tuned on the small presets; benchmarks/sweep.py does such sweeps.
"""

import math
from typing import Any, NamedTuple

from homespun.errors import InputError
from homespun.settings.schema import ARCHITECTURE_SETTINGS, Settings
from homespun.units import round_up


class Preset(NamedTuple):
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    vocab_size: int
    seq_len: int
    min_step_tokens: int  # a longer run takes larger steps
    tied: bool = True  # the bigram init needs a head of its own, and pays most in the short runs of small models


PRESETS = {
    "2m": Preset(4, 128, 256, 2, 2, 8192, 256, 2**11, tied=False),
    "10m": Preset(6, 320, 896, 5, 5, 8192, 512, 2**12, tied=False),
    "30m": Preset(8, 512, 1408, 8, 8, 8192, 512, 2**14),
    "124m": Preset(16, 768, 2048, 12, 4, 32768, 1024, 2**17),
    "350m": Preset(28, 1024, 2816, 16, 4, 32768, 2048, 2**18),
    "1b": Preset(20, 2048, 5632, 16, 8, 32768, 2048, 2**19),
}
# `2m` was released with this many heads, and has them wherever a setting such as `kv_heads` may count on that.
RELEASED_2M_HEADS = 8
DEMO = {"vocab_size": 2048, "seq_len": 128, "batch_size": 16}

BASE_WIDTH = 128
# At BASE_WIDTH, from a random init and from the bigram init. The second has more to lose to a large step.
LEARNING_RATES = {"muon": 8e-3, "shampoo": 6e-3, "adamw": 3e-3, "adam": 3e-3, "lion": 1.2e-3, "sgd": 1.0}
BIGRAM_LEARNING_RATES = {"muon": 8e-3, "shampoo": 3e-3, "adamw": 1.5e-3, "adam": 1.5e-3, "lion": 6e-4, "sgd": 0.06}
WIDTH_EXPONENT = 0.75  # the rate of a wider model falls with this power of its width
WEIGHT_DECAYS = {"muon": 0.1, "shampoo": 0.1, "adamw": 0.1, "adam": 0.0, "lion": 0.5, "sgd": 0.0}

# With Muon. An embedding that starts from the bigram counts has less to learn, and more to lose.
EMBEDDING_LR_RATIOS = {"random": 2.0, "bigram": 0.5}
# Muon's decays for a run of a million tokens, and for one of a hundred million or more.
MUON_DECAYS = {"momentum": (0.85, 0.95), "beta1": (0.6, 0.9), "beta2": (0.997, 0.95)}
# The defaults that change with a run's length in tokens.
LENGTH_DEPENDENT = ("batch_size", *MUON_DECAYS)
# The length assumed for a run in minutes. People choose a model to suit their machine, so one figure serves for all.
TOKENS_PER_MINUTE = 300_000


def pretraining_defaults(settings: Settings, tokens: float | None = None) -> dict[str, Any]:
    """For a preset. `tokens` is the length of a run that is set in epochs, once the data has been counted."""
    if (settings.rope_scaling is None) != (settings.rope_factor is None):
        raise InputError("rope_scaling and rope_factor go together. Set both or neither.")
    preset = PRESETS[settings.model.lower()]
    width = settings.width or preset.width
    heads = settings.heads or preset.heads
    if preset is PRESETS["2m"] and not settings.heads and (settings.width or settings.kv_heads or settings.head_dim):
        heads = RELEASED_2M_HEADS
    is_tied = settings.tie_embeddings
    if is_tied is None:
        is_tied = preset.tied and settings.init != "bigram"
    init = settings.init or ("random" if is_tied else "bigram")
    seq_len = settings.seq_len or preset.seq_len
    optimizer = settings.optimizer or "muon"
    keeps_grouped_heads = preset.kv_heads < preset.heads and heads % preset.kv_heads == 0

    # A step has about twice the square root of the run's tokens, as a power of two.
    tokens = tokens or settings.tokens or (settings.minutes or 0) * TOKENS_PER_MINUTE
    step_tokens = max(preset.min_step_tokens, 2 ** round(math.log2(2 * math.sqrt(tokens or 1))))
    batch_size = settings.batch_size or max(1, step_tokens // seq_len)
    lr = (BIGRAM_LEARNING_RATES if init == "bigram" else LEARNING_RATES)[optimizer]
    lr *= (BASE_WIDTH / max(width, BASE_WIDTH)) ** WIDTH_EXPONENT

    defaults = {
        "method": "full",
        "layers": preset.layers,
        "width": width,
        "mlp_width": round_up(preset.mlp_width * width // preset.width, 32),
        "heads": heads,
        "kv_heads": preset.kv_heads if keeps_grouped_heads else heads,
        "tie_embeddings": is_tied,
        "init": init,
        "attention_bias": False,
        "mlp_bias": False,
        "rope_theta": 10_000.0,
        "vocab_size": preset.vocab_size,
        "seq_len": seq_len,
        "batch_size": batch_size,
        "optimizer": optimizer,
        "lr": two_digits(lr),
        "schedule": "wsd",
        "warmup": 0.03,
        "weight_decay": WEIGHT_DECAYS[optimizer],
        "beta2": 0.99 if optimizer == "lion" else 0.95,
    }
    if optimizer == "muon":
        defaults |= _muon_defaults(tokens or (settings.steps or math.inf) * batch_size * seq_len)
        defaults["embedding_lr_ratio"] = EMBEDDING_LR_RATIOS[init]
    return defaults


def scratch_defaults(settings: Settings, width: int, context: int, tokens: float | None = None) -> dict[str, Any]:
    """For pretraining another architecture: the defaults of the preset that is nearest in width."""
    nearest = min(PRESETS, key=lambda name: abs(PRESETS[name].width - width))
    seq_len = settings.seq_len or min(PRESETS[nearest].seq_len, context)
    as_preset = settings.replace(model=nearest, width=width, seq_len=seq_len, init="random")
    return {
        key: value for key, value in pretraining_defaults(as_preset, tokens).items() if key not in ARCHITECTURE_SETTINGS
    }


def _muon_defaults(tokens: float) -> dict[str, float]:
    """Early on the gradient turns quickly, so a short run wants little momentum, and a long memory of rare tokens."""
    length = min(max(math.log10(tokens / 1e6) / 2, 0), 1)  # 0 at a million tokens, and 1 at a hundred million
    defaults = {}
    for key, (short, long) in MUON_DECAYS.items():
        # A decay's memory lasts 1 / (1 - decay) steps, and that is what is interpolated, geometrically.
        defaults[key] = round(1 - (1 - short) ** (1 - length) * (1 - long) ** length, 3)
    return defaults


def two_digits(value: float) -> float:
    return float(f"{value:.2g}")
