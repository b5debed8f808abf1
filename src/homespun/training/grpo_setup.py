"""Building GRPO from a run's settings. A reward that could not work is refused here, before a weight is loaded."""

from homespun.data.chat_template import ChatTemplate
from homespun.data.dataset import Dataset
from homespun.data.prompt_dataset import PromptDataset
from homespun.data.tokenizer import Tokenizer
from homespun.errors import InputError
from homespun.objectives.grpo import Grpo
from homespun.rewards.base import Reward
from homespun.rewards.entries import open_entry
from homespun.rewards.weighted import WeightedRewards
from homespun.settings.run_config import RunConfig
from homespun.units import counted


def build_grpo(config: RunConfig, tokenizer: Tokenizer, train: Dataset, val: Dataset, steps: int | None) -> Grpo:
    assert isinstance(train, PromptDataset) and isinstance(val, PromptDataset)
    assert config.group_size and config.reward_timeout and config.beta is not None
    weights = config.reward_weights or [1.0] * len(config.reward)
    if len(weights) != len(config.reward):
        raise InputError(
            f"reward_weights has {counted(len(weights), 'number')} for {counted(len(config.reward), 'reward')}. "
            "Give one for each."
        )
    rewards = [open_entry(entry, config.trust_remote_code) for entry in config.reward]
    for reward in rewards:
        for data in (train, val):
            _check(reward, data)
    return Grpo(
        train=train,
        val=val,
        template=ChatTemplate(tokenizer),
        rewards=WeightedRewards(rewards, weights),
        group_size=config.group_size,
        beta=config.beta,
        reward_timeout=config.reward_timeout,
        steps=steps,
        seed=config.seed,
    )


def _check(reward: Reward, data: PromptDataset) -> None:
    if not reward.needs_references:  # every row has the same columns
        reward.check([data.prompt_row(0)])
        return
    for row in map(data.prompt_row, range(len(data))):
        if row.reference is None:
            raise InputError(
                f"{row.place} has no answer for the reward `{reward.name}` to compare with. Name the answers' column "
                "with --columns completion=NAME, or use a function of your own: --reward FILE.py:NAME."
            )
        reward.check([row])
