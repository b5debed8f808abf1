"""Answers from the weights that are being trained, as examples to train on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from homespun.backends.engine import Engine
from homespun.data.batching import IGNORE_INDEX, Example
from homespun.inference.answer_text import AnswerText
from homespun.inference.generator import Generator
from homespun.inference.sampler import Sampler
from homespun.inference.scheduler import NewToken, Request, Scheduler
from homespun.loading.model_folder import stop_ids
from homespun.objectives.base import Sample
from homespun.training.job import Job


def generator_for(engine: Engine, job: Job) -> Generator:
    return Generator(
        engine,
        job.tokenizer,
        stop_ids(job.hf_config),
        job.data_kind.uses_chat_template,
        parse_special_tokens=job.config.parse_special_tokens,
        trained_seq_len=job.config.seq_len,
    )


@dataclass
class PolicySampler:
    job: Job
    engine: Engine
    check: Callable[[], None]  # called after each forward pass

    @cached_property
    def _generator(self) -> Generator:
        return generator_for(self.engine, self.job)

    @cached_property
    def _stops(self) -> set[int]:
        """An image's placeholder ends an answer too. Among the inputs, it would stand for an image that is missing."""
        image_grid = self.engine.model_spec.config.image_grid
        placeholders = [image_grid.token_id] if image_grid else []
        return {*self._generator.stops, self._generator.template.stop_id, *placeholders}

    def sample(self, prompts: Sequence[Example], step: int, count: int, greedy: bool) -> list[list[Sample]]:
        """As `Policy.sample`. The KV cache lasts only as long as this call."""
        if not prompts:
            return []
        branches = [prompt._replace(branch=branch) for prompt in prompts for branch in range(count)]
        unfinished = {}
        for index, prompt in enumerate(branches):
            request = self._request(prompt, step, greedy)
            unfinished[request] = _Unfinished(prompt, self._generator.answer_text(index, request, is_chat=True))

        capacity = max(len(request.prompt) + request.sampler.max_tokens for request in unfinished)
        slots = min(self.engine.execution.generation_slots, len(branches))
        scheduler = Scheduler(self.engine, slots, capacity, self.job.tokenizer.size)
        for request in unfinished:
            scheduler.add(request)
        while scheduler.busy:
            for new in scheduler.step():
                unfinished[new.request].add(new)
            self.check()

        samples = [answer.finished() for answer in unfinished.values()]
        return [samples[start : start + count] for start in range(0, len(samples), count)]

    def _request(self, prompt: Example, step: int, greedy: bool) -> Request:
        """Its random numbers depend neither on the process that samples it nor on the other requests."""
        config, lineage = self.job.config, self.job.lineage
        assert config.max_new_tokens and config.temperature
        seeds = np.random.SeedSequence([config.seed, step + (lineage.steps if lineage else 0), *prompt.key])
        sampler = Sampler(
            max_tokens=config.max_new_tokens,
            temperature=0 if greedy else config.temperature,
            seed=int(seeds.generate_state(1, np.uint64)[0]),
        )
        # Asking for no likeliest tokens still gives the entropy.
        return Request(prompt.inputs.tolist(), sampler, self._stops, prompt.image_refs, top_logprobs=0)


@dataclass
class _Unfinished:
    prompt: Example
    text: AnswerText
    entropy: float = 0.0

    def add(self, new: NewToken) -> None:
        assert new.sampled.entropy is not None
        self.text.add(new)
        self.entropy += new.sampled.entropy

    def finished(self) -> Sample:
        completion = self.text.completion()
        answer = np.array(completion.token_ids, self.prompt.inputs.dtype)
        example = self.prompt._replace(
            inputs=np.concatenate([self.prompt.inputs, answer[:-1]]),
            targets=np.pad(answer, (completion.prompt_tokens - 1, 0), constant_values=IGNORE_INDEX),
        )
        truncated = completion.finish_reason == "length"
        return Sample(example, completion.token_ids, completion.text, truncated, self.entropy)
