"""LoRA with TRL's GRPOTrainer, for one epoch. The tokens are the sampled ones."""

import tempfile

from reward import variety
from trl import GRPOConfig, GRPOTrainer
from trl_lora import QUIET, Steps, job, trainer_arguments

steps = Steps()


def counted(completion_ids, **columns):
    steps.tokens[-1] += sum(map(len, completion_ids))
    return variety(completion_ids)


with tempfile.TemporaryDirectory() as folder:
    sampling = {"num_generations": job.group_size, "max_completion_length": job.max_new_tokens}
    config = GRPOConfig(folder, num_train_epochs=1, **sampling | QUIET | job.options)
    GRPOTrainer(args=config, reward_funcs=counted, **trainer_arguments(steps)).train()
steps.report()
