"""Whether a model can teach another. None of this needs their weights."""

import logging

from homespun.data.dataset import Dataset
from homespun.data.tokenizer import Tokenizer
from homespun.errors import InputError
from homespun.loading.pretrained import Pretrained
from homespun.model.spec import ModelSpec

log = logging.getLogger(__name__)

# Two tokenizers with one vocabulary may still differ in their merges, or in how they treat digits and spaces.
PROBE = "The naïve cafés' 1234567 orders weren't READY:\n\n\tdef f(x):  return x**2  # 你好, мир"


def require_same_tokens(teacher: Pretrained, tokenizer: Tokenizer, is_pretraining: bool) -> None:
    """`tokenizer` is the student's. The teacher's may go on with further tokens."""
    difference = _difference(teacher.tokenizer, tokenizer)
    if difference is None:
        return
    advice = f"Add --tokenizer {teacher.name}." if is_pretraining else "Choose a teacher of the student's own family."
    raise InputError(
        f"The teacher, {teacher.name}, has another tokenizer than the student: {difference}. "
        f"Distillation compares the two token by token. {advice}"
    )


def require_readable(teacher: Pretrained, student: ModelSpec, tokenizer: Tokenizer, seq_len: int) -> None:
    """Refuse a teacher that could not read all that the student does."""
    config = teacher.model_spec.config
    tokens = min(tokenizer.size, student.config.vocab_size)
    if config.vocab_size < tokens:
        raise InputError(
            f"The teacher, {teacher.name}, has an embedding for only {config.vocab_size:,} of the student's "
            f"{tokens:,} tokens. Choose another teacher."
        )
    if config.context < seq_len:
        raise InputError(
            f"The teacher, {teacher.name}, has a context of {config.context:,} tokens, and the rows have up to "
            f"{seq_len:,}. Add --seq-len {config.context}."
        )
    if teacher.model_spec.prefix > student.prefix:
        raise InputError(
            f"The teacher, {teacher.name}, attends both ways in a row's first {teacher.model_spec.prefix} tokens, so "
            "it would see those that it is to predict. Choose another teacher."
        )


def refuse_images(*datasets: Dataset) -> None:
    if any(any(dataset.image_refs_by_example()) for dataset in datasets):
        raise InputError("The data has images, and a teacher reads only text. Train on it without --teacher.")


def warn_of_other_template(teacher: Pretrained, tokenizer: Tokenizer) -> None:
    if teacher.tokenizer.template != tokenizer.template:
        has = "another chat template than the student" if teacher.tokenizer.template else "no chat template"
        log.warning(
            f"The teacher, {teacher.name}, has {has}. It reads the chats as the student's template writes them, and "
            "may teach less well if that is far from what it was trained on."
        )


def shared_vocab_size(teacher: Pretrained, student: ModelSpec, tokenizer: Tokenizer) -> int:
    """The ids below this mean the same to both models. Their heads may be padded to different sizes."""
    sizes = [teacher.model_spec.config.vocab_size, student.config.vocab_size]
    if teacher.tokenizer.size > tokenizer.size:
        sizes.append(tokenizer.size)
    return min(sizes)


def _difference(teacher: Tokenizer, student: Tokenizer) -> str | None:
    if teacher.definition == student.definition:
        return None
    teacher_ids = teacher.backend.get_vocab()
    student_ids = student.backend.get_vocab()
    differing = [token for token, token_id in student_ids.items() if teacher_ids.get(token) != token_id]
    if differing:
        token = min(differing, key=student_ids.get)
        theirs = f"{teacher_ids[token]} for the teacher" if token in teacher_ids else "unknown to the teacher"
        return (
            f"it has {len(teacher_ids):,} tokens and the student {len(student_ids):,}, of which {len(differing):,} "
            f"differ. For example, {token!r} is {student_ids[token]} for the student and {theirs}"
        )
    if teacher.encode(PROBE) != student.encode(PROBE):
        return "they have the same tokens, but split a text into them differently"
    return None
