"""lm-eval's tasks, run through our engine. This module needs the `lm-eval` extra."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager

from homespun.errors import HomespunError, InputError, did_you_mean
from homespun.inference.generator import Generator
from homespun.inference.sampler import Sampler
from homespun.scoring.loglikelihood import LoglikelihoodScorer

DEFAULT_MAX_TOKENS = 256  # for a task that sets no limit, as in lm-eval's own models


class HomespunLM(LM):  # type: ignore[misc]
    """Answers the three kinds of request that lm-eval makes of a model."""

    def __init__(self, scorer: LoglikelihoodScorer, generator: Generator) -> None:
        super().__init__()
        self.scorer = scorer
        self.generator = generator

    def loglikelihood(self, requests: Sequence[Instance]) -> list[tuple[float, bool]]:
        """For each (context, continuation), its log-likelihood and whether greedy decoding would write it."""
        examples = [self.scorer.encode(*request.args) for request in requests]
        return [(-score.loss, score.hits == score.tokens) for score in self.scorer.score(examples)]

    def loglikelihood_rolling(self, requests: Sequence[Instance]) -> list[float]:
        return [self._rolling_loglikelihood(request.args[0]) for request in requests]

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        prompts = [request.args[0] for request in requests]
        samplers = [_sampler(request.args[1]) for request in requests]
        completions = self.generator.complete(prompts, samplers, truncate=True)
        return [completion.text for completion in sorted(completions, key=lambda completion: completion.index)]

    def _rolling_loglikelihood(self, text: str) -> float:
        """Each token is scored once, in windows of `seq_len`. A short last window reaches back for a full context."""
        tokenizer = self.scorer.tokenizer
        seq_len = self.scorer.seq_len
        ids = (tokenizer.bos_ids or [tokenizer.eos_id]) + tokenizer.encode(text)
        windows = []
        for start in range(1, len(ids), seq_len):
            context = ids[max(start - seq_len, 0) : start]
            windows.append(self.scorer.example(context, ids[start : start + seq_len]))
        return -sum(score.loss for score in self.scorer.score(windows))


def _sampler(options: dict[str, Any]) -> Sampler:
    """`options` are a task's `generation_kwargs`."""
    stops = options.get("until") or []
    if isinstance(stops, str):
        stops = [stops]
    return Sampler(
        max_tokens=options.get("max_gen_toks", DEFAULT_MAX_TOKENS),
        temperature=options.get("temperature", 1.0) if options.get("do_sample") else 0.0,
        top_p=options.get("top_p", 1.0),
        top_k=options.get("top_k", 0),
        stop=[stop for stop in stops if stop],
    )


def run_tasks(
    scorer: LoglikelihoodScorer, generator: Generator, tasks: Sequence[str], limit: int | None, shots: int | None
) -> dict[str, dict[str, float]]:
    """Each task's metrics. A task is one of lm-eval's names, or the path of a task's YAML file."""
    names = [task for task in tasks if not Path(task).is_file()]
    manager = TaskManager(include_defaults=bool(names))  # listing the built-in tasks takes seconds
    for name in names:
        if name not in manager.all_tasks:
            raise InputError(f"lm-eval has no task {name!r}.{did_you_mean(name, manager.all_tasks)}")
    try:
        output = lm_eval.simple_evaluate(
            HomespunLM(scorer, generator),
            tasks=list(tasks),
            task_manager=manager,
            limit=limit,
            num_fewshot=shots,
            log_samples=False,
        )
    except OSError as error:
        raise HomespunError(
            f"lm-eval could not load a task's data ({error!s:.200}). To work offline, score a local file with --data."
        ) from None
    return {task: _metrics_of(results) for task, results in output["results"].items()}


def _metrics_of(results: dict[str, Any]) -> dict[str, float]:
    """lm-eval names a metric "METRIC,FILTER", in which the filter is usually "none". Its other keys are not metrics."""
    return {
        key.removesuffix(",none"): value for key, value in results.items() if "," in key and isinstance(value, float)
    }
