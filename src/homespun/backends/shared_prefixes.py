"""Which models can compute the prefix that sequences have in common only once."""

from homespun.model.architecture import ModelConfig


def can_share_prefixes(config: ModelConfig) -> bool:
    """Whether our decoder computes all of it, and a token's activations depend on no later token.

    A prefix that attends both ways reaches later tokens, and LongRoPE's frequencies depend on a sequence's length.
    """
    scalings = [attention.rope.scaling for attention in config.attentions if attention.rope]
    has_long_rope = any(scaling and scaling.kind == "longrope" for scaling in scalings)
    attends_both_ways = config.pattern is not None and config.pattern.prefix > 0
    return config.is_native_text_model and not has_long_rope and not attends_both_ways
