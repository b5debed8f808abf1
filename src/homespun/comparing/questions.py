"""What is settled about the rows before any model is loaded: the metric, the answers' length, and which rows fit."""

import logging
from collections.abc import Sequence
from statistics import median

from homespun.comparing.contenders import Contender
from homespun.comparing.measuring import model_for, prompt_for
from homespun.data.prompts import PromptRow
from homespun.data.unusable import UnusableRow
from homespun.errors import InputError
from homespun.rewards.answers import reference_answer
from homespun.rewards.base import Reward
from homespun.rewards.metrics import METRICS, choose_metric
from homespun.units import counted

log = logging.getLogger(__name__)

LONG_REFERENCE_WORDS = 15  # a model seldom repeats more than this word for word
SPARE_TOKENS = 32  # for a code block, or the tags around a tool call or an empty thought
FREE_FORM_TOKENS = 256  # where an answer may work its way to the result
WHOLE_ANSWER_METRICS = ("exact", "json")  # an answer that is much longer than its reference is wrong anyway


def default_metric(rows: Sequence[PromptRow], run: Contender) -> Reward:
    """A run's own reward function is code, which runs only if the command names it."""
    rewards = run.trained_with.get("reward", [])
    weights = dict(zip(rewards, run.trained_with.get("reward_weights") or [1] * len(rewards), strict=True))
    if built_in := [name for name in rewards if name in METRICS and weights[name] > 0]:
        name = max(built_in, key=weights.__getitem__)
        log.info("Scoring with --metric %s, which is a reward of %s.", name, run.name)
        return METRICS[name]
    if rewards:
        log.info("To score with a function that %s was rewarded by, name it in --metric.", run.name)

    references = [reference_answer(row.reference) for row in rows if row.reference]
    metric, reason = choose_metric(references)
    log.info("Scoring with --metric %s, as %s.", metric.name, reason)
    if metric.name == "exact" and median(len(answer.text.split()) for answer in references) > LONG_REFERENCE_WORDS:
        log.warning(
            "These references are long, so even a good answer will seldom match one word for word. "
            "Go by the loss and read the answers, or score them with your own --metric FILE.py:NAME."
        )
    return metric


def default_max_tokens(rows: Sequence[PromptRow], contenders: Sequence[Contender], metric: Reward) -> int:
    """Half as much again as the longest reference, with its reasoning, in any of the models' tokens."""
    references = [reference_answer(row.reference) for row in rows if row.reference]
    texts = [f"{reference.reasoning} {reference}" for reference in references]
    lengths = [len(ids) for contender in contenders for ids in contender.model.tokenizer.encode_all(texts)]
    fitting = max(lengths, default=0) * 3 // 2 + SPARE_TOKENS
    return fitting if metric.name in WHOLE_ANSWER_METRICS else max(fitting, FREE_FORM_TOKENS)


def askable_rows(rows: Sequence[PromptRow], contenders: Sequence[Contender]) -> list[PromptRow]:
    """A row that one model cannot be asked is left out for all, so that their scores are of the same rows."""
    for contender in contenders:
        model_for(contender, rows)
    askable = []
    problems = []
    for row in rows:
        problem = next(filter(None, (_problem(contender, row) for contender in contenders)), None)
        if problem:
            problems.append(f"{row.place}: {problem}")
        else:
            askable.append(row)
    if not askable:
        raise InputError(f"None of the rows can be used. {problems[0]}")
    if problems:
        log.warning("%s cannot be used, and will be left out. %s", counted(len(problems), "row"), problems[0])
    return askable


def _problem(contender: Contender, row: PromptRow) -> str | None:
    try:
        ids = contender.template.encode_prompt(prompt_for(contender, row))
        contender.context.require_room(len(ids), "the prompt")
    except UnusableRow as error:
        return f"for {contender.name}, it is {error}."
    except InputError as error:
        return f"for {contender.name}, {error}"
    return None
