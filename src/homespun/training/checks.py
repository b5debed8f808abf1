"""Settings that would have no effect, or that contradict each other, are refused by name."""

from collections.abc import Iterable

from homespun.data.kinds import DataKind
from homespun.data.readers.hub import is_remote
from homespun.errors import InputError
from homespun.model.masks import PROMPT, AttentionPattern
from homespun.settings.run_config import RunConfig
from homespun.settings.schema import SHAMPOO_SETTINGS, Settings

MIN_SWEEP_STEPS = 10


def refuse_unused(settings: Settings, keys: Iterable[str], reason: str) -> None:
    """A setting at its default passes, because a run's config.yaml lists every setting."""
    for key in keys:
        if getattr(settings, key) not in (None, Settings.model_fields[key].default):
            raise InputError(f"{key} would have no effect: {reason}.")


def check_config(settings: Settings, config: RunConfig) -> None:
    """`config` is `settings` with the defaults filled in."""
    _check_optimizer(settings, config)
    if config.objective == "distill":
        _check_distillation(config)
    if not config.patience:
        refuse_unused(settings, ["min_delta"], "patience is not set")
    if "wandb" not in config.track:
        refuse_unused(settings, ["wandb_project"], "track does not name wandb")
    if not any(is_remote(entry) for entry in config.data):
        refuse_unused(settings, ["hub_tokens"], "data names no hub dataset")

    if config.init == "bigram" and config.tie_embeddings:
        raise InputError("init bigram needs an output head of its own, and tie_embeddings is on. Keep one of the two.")
    if config.patience and config.eval_every == 0:
        raise InputError("patience needs validations, and eval_every is 0. Set --eval-every to a number of steps.")
    if config.mix and len(config.mix) != len(config.data):
        raise InputError(f"mix needs a weight for each of the {len(config.data)} entries of data.")
    if config.start_step and config.minutes:
        raise InputError("start_step needs a length in steps, epochs or tokens, and not in minutes.")


def check_pattern(pattern: AttentionPattern, data_kind: DataKind, seq_len: int) -> None:
    if data_kind.uses_chat_template:
        if pattern.uses("documents"):
            raise InputError("attention_mask: documents is for text. A chat never attends to another one anyway.")
        return
    advice = f"Write one below seq_len, as in prefix({seq_len // 4})."
    if pattern.prefix == PROMPT:
        raise InputError(f"attention_mask: prefix needs a length for text. {advice}")
    if pattern.prefix >= seq_len:
        raise InputError(f"attention_mask: a prefix of that length leaves nothing to train on. {advice}")


def _check_distillation(config: RunConfig) -> None:
    if config.beta and config.beta > 1:
        raise InputError(f"beta is {config.beta:g}. In distillation it goes from 0 (forward KL) to 1 (reverse KL).")
    if config.minutes and not config.on_policy:
        raise InputError(
            "The teacher scores a run's rows before its first step, so the length cannot be in minutes. "
            "Give --steps, --epochs or --tokens."
        )


def _check_optimizer(settings: Settings, config: RunConfig) -> None:
    reason = f"optimizer is {config.optimizer}"
    if config.optimizer not in ("muon", "sgd"):
        refuse_unused(settings, ["momentum", "nesterov"], reason)
    if config.optimizer != "shampoo":
        refuse_unused(settings, SHAMPOO_SETTINGS, reason)
    if config.optimizer in ("lion", "sgd"):
        refuse_unused(settings, ["eps"], reason)
    # These are the defaults of pretraining and of fine-tuning, which a run's config.yaml spells out.
    has_default_betas = config.beta1 == 0.9 and config.beta2 in (0.95, 0.99)
    if config.optimizer == "sgd" and not has_default_betas:
        raise InputError("beta1 and beta2 would have no effect: optimizer is sgd. Set its momentum instead.")
    if config.method != "full":
        refuse_unused(settings, ["embedding_lr_ratio"], f"{config.method} does not train the embedding")

    if config.average and config.weight_storage != "float32":
        raise InputError("average needs weight_storage float32.")
    if config.average and config.sync_every > 1:
        raise InputError("average needs one model at every step, so it cannot be used with sync_every.")
    if config.lr_sweep and settings.lr:
        raise InputError("lr_sweep chooses lr. Keep one of the two.")
    if config.lr_sweep and not _is_sweep(config.lr_sweep):
        raise InputError(
            f"lr_sweep is LOWEST,HIGHEST,STEPS, such as 1e-5,1,100, with at least {MIN_SWEEP_STEPS} steps."
        )


def _is_sweep(values: list[float]) -> bool:
    if len(values) != 3:
        return False
    lowest, highest, steps = values
    return lowest < highest and steps >= MIN_SWEEP_STEPS
