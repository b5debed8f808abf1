"""From where on a decoder computes only the tokens whose outputs are wanted, such as those that have targets.

After the last mixer that makes keys and values or a state, nothing passes from one token to another. So the rest of
that layer can leave out all the other tokens, and so can any later layers, which borrow their keys and values.
"""

from homespun.model.architecture import ModelConfig

# Picking the tokens copies the mixer's output. Up to this share of them, that takes less memory than it saves.
MOST_WANTED = 7 / 8
MOST_WANTED_WITH_TILES = 1 / 2  # tiles keep no activations of the MLP, so there is less to save


def last_mixing_layer(config: ModelConfig) -> int:
    return config.cross_decoder.start - 1


def skips_unwanted(config: ModelConfig, wanted_share: float, mlp_tile: int, balances_experts: bool) -> bool:
    """Whether all that follows that layer's mixer is computed for the wanted tokens alone."""
    if config.library:
        return False
    index = last_mixing_layer(config)
    if balances_experts and config.layers[index].experts:  # the load-balancing loss takes in every token
        return False
    if config.tower and index < config.image_inputs.deepstack_layers:  # features are added to its output by position
        return False
    return 0 < wanted_share <= (MOST_WANTED_WITH_TILES if mlp_tile else MOST_WANTED)
