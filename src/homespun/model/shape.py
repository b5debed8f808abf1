"""The shape of a Llama-family decoder, to and from Hugging Face's config.json."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from homespun.errors import InputError
from homespun.model.code import read_code
from homespun.model.patterns import Pattern
from homespun.settings.schema import Settings

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
SCALINGS = ("linear", "llama3", "yarn")
PATTERN = "homespun_attention"  # the key in a run's config; no export has it


@dataclass(frozen=True)
class Shape:
    vocab_size: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    tied: bool
    norm_eps: float
    rope_theta: float
    rope_scaling: dict[str, Any] | None = field(hash=False)
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    window: int | None  # how many keys back a query sees
    pattern: Pattern | None = None

    @cached_property
    def attention(self) -> Pattern:
        """The window and the pattern as one."""
        pattern = self.pattern or Pattern()
        return replace(pattern, mask=f"window({self.window}) and ({pattern.mask})") if self.window else pattern


def preset_config(settings: Settings, vocab_size: int, end: int) -> dict[str, Any]:
    """The config.json of a model to pretrain: plain Llama."""
    width, heads, kv_heads = settings.width, settings.heads, settings.kv_heads
    if settings.head_dim is None and (width % heads or width // heads % 2):
        raise InputError(f"width {width} over heads {heads} must be a whole, even number: it is the size of a head.")
    if heads % kv_heads:
        raise InputError(f"heads {heads} must be a multiple of kv_heads {kv_heads}.")
    scaling: dict[str, Any] | None = None
    if settings.rope_scaling and settings.rope_factor:
        scaling = {"rope_type": settings.rope_scaling, "factor": settings.rope_factor}
        if settings.rope_scaling != "linear":
            scaling["original_max_position_embeddings"] = max(1, int(settings.seq_len / settings.rope_factor))
        if settings.rope_scaling == "llama3":
            scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocab_size,
        "num_hidden_layers": settings.layers,
        "hidden_size": width,
        "intermediate_size": settings.mlp_width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": settings.head_dim or width // heads,
        "max_position_embeddings": settings.seq_len,
        "hidden_act": "silu",
        "rms_norm_eps": settings.norm_eps,
        "rope_theta": settings.rope_theta,
        "rope_scaling": scaling,
        "attention_bias": settings.attention_bias,
        "mlp_bias": settings.mlp_bias,
        "tie_word_embeddings": settings.tie_embeddings,
        "bos_token_id": end,
        "eos_token_id": end,
    }
    return with_pattern(config, settings, end)


def with_pattern(config: dict[str, Any], settings: Settings, end: int) -> dict[str, Any]:
    """The config with the attention that the settings ask for. A Llama with only a sliding window is a Mistral."""
    if not (settings.attention_mask or settings.attention_score or settings.attention_code):
        return config
    code = read_code(settings.attention_code) if settings.attention_code else ""
    pattern = Pattern(settings.attention_mask or "causal", settings.attention_score or "", code, end)
    pattern.check(config["num_attention_heads"])
    if code and not pattern.names_own_code:
        raise InputError(
            "attention_code would have no effect: name its functions in attention_mask or attention_score."
        )
    config = {key: value for key, value in config.items() if key != PATTERN}
    if pattern == Pattern(end=end):
        return config
    biased = config.get("attention_bias") or config.get("mlp_bias")
    if pattern.plain_window and config["model_type"] in ("llama", "mistral") and not biased:
        mistral = {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
        return config | mistral | {"sliding_window": pattern.plain_window}
    return config | {PATTERN: asdict(pattern)}


def read_shape(config: dict[str, Any], source: str = "the model") -> Shape:
    family = config.get("model_type")
    if family not in FAMILIES:
        raise InputError(f"{source} is a {family} model. Homespun runs {', '.join(FAMILIES)}.")
    theta, scaling = read_rope(config)
    unsupported = {
        "hidden_act": config.get("hidden_act", "silu") != "silu",
        "rope_scaling": scaling and scaling["rope_type"] not in SCALINGS,
        "rope_traditional": config.get("rope_traditional") or config.get("rope_interleaved"),
        "partial_rotary_factor": (config.get("rope_parameters") or config).get("partial_rotary_factor", 1) != 1,
        "use_sliding_window": config.get("use_sliding_window"),
        "attention_dropout": config.get("attention_dropout"),
    }
    for key in (key for key, found in unsupported.items() if found):
        raise InputError(f"{source}: Homespun's decoder cannot honour the {key} in its config.json.")
    try:
        heads = config["num_attention_heads"]
        bias = family in ("llama", "qwen3") and bool(config.get("attention_bias"))
        return Shape(
            vocab_size=config["vocab_size"],
            layers=config["num_hidden_layers"],
            width=config["hidden_size"],
            mlp_width=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or (128 if family == "qwen3" else config["hidden_size"] // heads),
            context=config.get("max_position_embeddings") or 2048,
            tied=bool(config.get("tie_word_embeddings")),
            norm_eps=config.get("rms_norm_eps", 1e-6),
            rope_theta=theta,
            rope_scaling=scaling,
            qkv_bias=bias or family == "qwen2",
            out_bias=bias,
            mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
            qk_norm=family == "qwen3",
            window=config.get("sliding_window", 4096) if family == "mistral" else None,
            pattern=Pattern(**config[PATTERN]) if PATTERN in config else None,
        )
    except KeyError as error:
        raise InputError(f"{source}: its config.json lacks {error.args[0]}.") from None


def read_rope(config: dict[str, Any]) -> tuple[float, dict[str, Any] | None]:
    """The base and the scaling, from the keys of transformers 4 or of transformers 5."""
    scaling = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    theta = scaling.pop("rope_theta", None) or config.get("rope_theta") or 10_000
    old_name = scaling.pop("type", "default")
    scaling.setdefault("rope_type", old_name)
    return float(theta), None if scaling["rope_type"] == "default" else scaling
