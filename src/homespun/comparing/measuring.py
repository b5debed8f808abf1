"""All that is asked of one model while it is loaded: its answers, and its loss on held-out and on general text."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from homespun.backends.engine import Engine
from homespun.backends.release import frees_memory
from homespun.cluster.parallel import SingleDevice
from homespun.comparing.contenders import Contender
from homespun.comparing.held_out import HeldOut
from homespun.data.batching import IGNORE_INDEX, Example
from homespun.data.chat_encoding import encode_chat
from homespun.data.chat_template import plain_template
from homespun.data.dataset import Dataset, DatasetOptions
from homespun.data.formats import Chat
from homespun.data.prompts import PromptRow
from homespun.data.unusable import UnusableRow
from homespun.errors import InputError
from homespun.inference.generator import Generator
from homespun.inference.loading import load_engine
from homespun.inference.sampler import Sampler
from homespun.loading.pretrained import Pretrained
from homespun.loading.towers import with_tower
from homespun.loading.vocabulary import require_data_embedded
from homespun.rewards.answers import Answer, generated_answer, reference_answer
from homespun.scoring.loglikelihood import LoglikelihoodScorer, require_finite
from homespun.scoring.perplexity import Scores, score_data
from homespun.settings.schema import Settings
from homespun.units import counted

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 30
PLAIN_USER_TURN = "\nUser:"


@dataclass(frozen=True)
class Measured:
    loss: float | None  # None if the rows have no references
    general_loss: float
    bits_per_byte: float | None = None  # of plain text
    answers: list[Answer] = field(default_factory=list)
    cut_off: list[bool] = field(default_factory=list)


@frees_memory
def measure(
    contender: Contender, data: HeldOut, general_text: Dataset, settings: Settings, max_tokens: int = 0
) -> Measured:
    """The model is loaded here, and gone when this returns. `settings` has the placement, `seq_len` and `train_on`."""
    assert settings.seq_len
    log.info("Asking %s for %s", contender.name, counted(len(data.rows), "answer") if data.rows else "its loss")
    model = model_for(contender, data.rows)
    engine = load_engine(
        model, settings.device, settings.precision, settings.seq_len, settings.memory_limit, settings.offload
    )
    try:
        general_loss = _score_text(engine, contender, general_text, settings.seq_len).loss
        if not data.rows:
            scores = _score_text(engine, contender, data.text_for(contender, settings.seq_len), settings.seq_len)
            return Measured(scores.loss, general_loss, scores.bits_per_byte)
        generator = Generator(
            engine=engine,
            tokenizer=model.tokenizer,
            stops=model.stops,
            chat=True,
            parse_special_tokens=data.read_options.parse_special_tokens,
            trained_seq_len=contender.trained_seq_len,
        )
        answers, cut_off = _answer(generator, contender, data.rows, max_tokens)
        loss = _loss_on_references(engine, contender, data, settings)
        return Measured(loss, general_loss, answers=answers, cut_off=cut_off)
    finally:
        engine.close_files()


def model_for(contender: Contender, rows: Sequence[PromptRow]) -> Pretrained:
    """With its vision tower, if a row has images."""
    row = next((row for row in rows if row.prompt.images), None)
    model = with_tower(contender.model) if row else contender.model
    if row and model.model_spec.config.image_grid is None:
        raise InputError(f"{row.place} has an image, and {contender.name} reads only text.")
    return model


def prompt_for(contender: Contender, row: PromptRow) -> Chat:
    """A run's prompt is as in training. Any other model is told to think just if the reference does, as it would
    otherwise be cut off in a thought that the run was taught to leave out. A run that trained on its own answers
    never saw a reference, so beside it no prompt depends on one."""
    if row.reference is None or contender.answers_freely:
        return row.prompt
    replies = contender.template.replies_for(row.prompt)
    if contender.trained_on_chats:
        return replies.history(row.chat)
    switch = replies.renderer.thinking_switch
    if switch is None:
        return row.prompt
    thinking = switch.on if reference_answer(row.reference).reasoning else switch.off
    return row.prompt._replace(template_kwargs={switch.variable: thinking} | (row.prompt.template_kwargs or {}))


def _answer(
    generator: Generator, contender: Contender, rows: Sequence[PromptRow], max_tokens: int
) -> tuple[list[Answer], list[bool]]:
    """Each row's answer, and whether it was cut off."""
    prompts = [prompt_for(contender, row) for row in rows]
    for row, prompt in zip(rows, prompts, strict=True):
        generator.encode(prompt, name=f"For {contender.name}, the prompt at {row.place}")  # it may not fit in memory
    tokenizer = generator.tokenizer
    # A model that was never taught the plain template goes on to write the user's next turn.
    is_untaught = not contender.trained_on_chats and tokenizer.template in (None, plain_template(tokenizer))
    sampler = Sampler(max_tokens=max_tokens, temperature=0, stop=PLAIN_USER_TURN if is_untaught else ())
    completions = []
    reported = time.monotonic()
    for completion in generator.complete(prompts, sampler):
        completions.append(completion)
        if time.monotonic() - reported > PROGRESS_SECONDS:
            log.info(f"  {len(completions):,} of {len(rows):,}")
            reported = time.monotonic()

    completions.sort(key=lambda completion: completion.index)
    answers = [
        generated_answer(completion.text, completion.token_ids, row, contender.template)
        for row, completion in zip(rows, completions, strict=True)
    ]
    return answers, [completion.finish_reason == "length" for completion in completions]


def _score_text(engine: Engine, contender: Contender, text: Dataset, seq_len: int) -> Scores:
    require_data_embedded(text, contender.text_tokenizer, engine.model_spec.config.vocab_size, "The text")
    scores = score_data(SingleDevice(engine), text, seq_len)
    require_finite(scores.loss)
    return scores


def _loss_on_references(engine: Engine, contender: Contender, data: HeldOut, settings: Settings) -> float | None:
    """As validation computes it, so it leaves out the rows that training would drop."""
    assert settings.seq_len
    options = DatasetOptions(
        seq_len=settings.seq_len,
        read_options=data.read_options,
        train_on=settings.train_on,
        stop_ids=contender.model.stops,
        image_grid=engine.model_spec.config.image_grid,
    )
    examples = []
    for row in data.rows:
        try:
            chats = encode_chat(row.chat, row.path.parent, contender.template, options)
        except UnusableRow:
            continue
        for chat in chats:
            targets = np.where(chat.trained, chat.ids, IGNORE_INDEX)
            examples.append(Example(inputs=chat.ids[:-1], targets=targets[1:], image_refs=chat.image_refs))

    scores = LoglikelihoodScorer(engine, contender.model.tokenizer, settings.seq_len).score(examples)
    tokens = sum(score.tokens for score in scores)
    return sum(score.loss for score in scores) / tokens if tokens else None
