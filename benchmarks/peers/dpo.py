"""LoRA with TRL's DPOTrainer, for one epoch. The tokens are those of both whole sequences of each pair."""

import tempfile

from trl import DPOConfig, DPOTrainer
from trl_lora import QUIET, Steps, job, now, trainer_arguments

steps = Steps()


class Timed(DPOTrainer):
    reference_seconds = 0.0

    def _precompute_ref_logps(self, *arguments, **options):
        started = now()
        dataset = super()._precompute_ref_logps(*arguments, **options)
        self.reference_seconds += now() - started
        return dataset

    def training_step(self, model, inputs, *rest):
        steps.tokens[-1] += int(inputs["attention_mask"].sum())
        return super().training_step(model, inputs, *rest)


with tempfile.TemporaryDirectory() as folder:
    config = DPOConfig(folder, max_length=job.seq_len, num_train_epochs=1, **QUIET | job.options)
    trainer = Timed(args=config, **trainer_arguments(steps))
    trainer.train()
steps.report(before=trainer.reference_seconds)
