"""Distillation: the divergence against TRL's, and the teacher's life beside a run."""

import gc
import json
import shutil
import signal
import sqlite3
import weakref
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import torch
from chat_support import CHATML, tune, write_chats, write_model
from support import CPUS, DEVICES, assert_same_run, column, gradients_of, interrupt, train, write_corpus, write_rows

import homespun
from homespun.backends.engine import open_engine
from homespun.errors import HomespunError, InputError
from homespun.objectives.distill import Distill
from homespun.objectives.divergence import divergence
from homespun.planning.inference import InferencePlanner
from homespun.storage.cache import cache_entry
from homespun.storage.files import cache_folder
from homespun.teaching.loaded import LoadedTeacher
from homespun.training.trainer import Trainer

EXACT = {"method": "full", "precision": "float32", "steps": 1, "eval_every": 0}
SAMPLING = {"data": "prompts.jsonl", "max_new_tokens": 6}


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    """A student and a narrower teacher, whose log-probabilities no other test has stored."""
    monkeypatch.setattr(
        "homespun.teaching.stored.cache_entry", lambda kind, key: cache_entry(kind, (key, str(tmp_path)))
    )
    write_chats()
    write_rows("prompts.jsonl", [{"prompt": "The weaver " * (1 + n % 3) + f"{n}?"} for n in range(9)])
    return write_model(), write_model("teacher", hidden_size=32)


@pytest.fixture
def scored(monkeypatch):
    """The examples that a loaded teacher has scored."""
    examples = []
    top_logprobs = LoadedTeacher.top_logprobs

    def record(self, more, check):
        tops = top_logprobs(self, more, check)
        examples.extend(more)
        return tops

    monkeypatch.setattr(LoadedTeacher, "top_logprobs", record)
    return examples


def distill(name="run", **settings):
    return tune(name, **{"teacher": "teacher"} | settings)


def first_step(monkeypatch, **settings):
    """Its examples, its loss and its gradients."""
    seen = {}
    step_loss, update = Distill.step_loss, Trainer._update

    def record_examples(*arguments):
        loss = step_loss(*arguments)
        seen["examples"] = loss.examples
        return loss

    def record_gradients(trainer, *arguments):
        seen["gradients"] = gradients_of(trainer.engine)
        update(trainer, *arguments)

    monkeypatch.setattr(Distill, "step_loss", record_examples)
    monkeypatch.setattr(Trainer, "_update", record_gradients)
    distill(**EXACT | settings)
    return seen["examples"], column()[0], seen["gradients"]


def padded(examples):
    """The inputs and the targets, as (examples, length)."""
    inputs = [torch.tensor(example.inputs).long() for example in examples]
    targets = [torch.tensor(example.targets).long() for example in examples]
    pad = torch.nn.utils.rnn.pad_sequence
    return pad(inputs, batch_first=True), pad(targets, batch_first=True, padding_value=-1)


def assert_same_step(loss, gradients, expected_loss, student):
    expected_loss.backward()
    assert loss == pytest.approx(expected_loss.item(), rel=1e-4)
    for name, parameter in student.named_parameters():
        np.testing.assert_allclose(gradients[name], parameter.grad, atol=1e-4 * parameter.grad.abs().max().item())


def stored_file():
    return max(cache_folder().glob("teachers/*/logprobs.sqlite"), key=lambda path: path.stat().st_mtime_ns)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_the_derivative_is_that_of_the_divergence(beta):
    random = np.random.default_rng(0)
    student, teacher = scipy.special.log_softmax(2 * random.normal(size=(2, 3, 20)), axis=-1)[..., :5]
    _, grads = divergence(student, teacher, beta)
    for token, nudge in enumerate(1e-6 * np.eye(5)):
        change = divergence(student + nudge, teacher, beta)[0] - divergence(student - nudge, teacher, beta)[0]
        np.testing.assert_allclose(grads[:, token], change / 2e-6, atol=1e-7)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_a_certain_model_gives_finite_numbers_and_an_equal_one_nothing_to_learn(beta):
    certain = np.array([[1e-7, -200]], np.float32)  # whose probabilities add up to more than 1
    unsure = np.log([[0.2, 0.1]])
    for student, teacher in [(certain, unsure), (unsure, certain)]:
        losses, grads = divergence(student, teacher, beta)
        assert 0 < losses[0] < 100
        assert np.isfinite(grads).all()
    for logprobs in (certain, unsure):
        np.testing.assert_allclose(np.append(*divergence(logprobs, logprobs, beta)), 0, atol=1e-12)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("beta", "micro_batch"), [(0, 1), (0.3, 4)])
def test_on_given_data_a_step_is_that_of_trls_gkd(models, monkeypatch, device, beta, micro_batch):
    from trl.experimental.gkd import GKDTrainer

    student, teacher = models
    settings = {"teacher_top_k": 1000, "beta": beta, "micro_batch": micro_batch, "device": device}
    examples, loss, gradients = first_step(monkeypatch, **settings)
    inputs, targets = padded(examples)
    labels = targets.masked_fill(targets < 0, -100)
    expected = GKDTrainer.generalized_jsd_loss(student(inputs).logits, teacher(inputs).logits.detach(), labels, beta)
    assert_same_step(loss, gradients, expected, student)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("beta", "micro_batch"), [(None, 1), (0.7, 4)])
def test_on_samples_a_step_is_that_of_trls_distillation_trainer(models, monkeypatch, device, beta, micro_batch):
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    settings = {"teacher_top_k": 300, "beta": beta, "micro_batch": micro_batch, "device": device}
    examples, loss, gradients = first_step(monkeypatch, **SAMPLING, **settings)
    inputs, targets = padded(examples)
    hidden = [model.model(inputs).last_hidden_state for model in models]
    heads = [model.lm_head.weight for model in models]
    expected, _, tokens = _chunked_divergence_loss(*hidden, *heads, targets >= 0, beta or 1.0)
    assert_same_step(loss, gradients, expected, models[0])
    assert column(key="completion_length") == [tokens / 4]


@pytest.mark.parametrize("device", CPUS)
@pytest.mark.parametrize(("student_rows", "teacher_rows"), [(300, 364), (364, 300)])
def test_a_few_tokens_and_the_rest_give_the_divergence_of_those_outcomes(
    monkeypatch, device, student_rows, teacher_rows
):
    """The two heads are padded differently, and the padding counts with the rest."""
    student = write_model("padded", vocab_size=student_rows)
    teacher = write_model("padded-teacher", vocab_size=teacher_rows, hidden_size=32)
    settings = {"model": "padded", "teacher": "padded-teacher", "teacher_top_k": 5, "device": device}
    examples, loss, gradients = first_step(monkeypatch, **settings)

    inputs, targets = padded(examples)
    p, ids = teacher(inputs).logits[targets >= 0].detach().softmax(-1)[:, :300].topk(5)
    q = student(inputs).logits[targets >= 0].softmax(-1).gather(-1, ids)
    p, q = (torch.distributions.Categorical(torch.cat([top, 1 - top.sum(-1, True)], -1)) for top in (p, q))
    assert_same_step(loss, gradients, torch.distributions.kl_divergence(p, q).mean(), student)


def test_the_student_nears_the_teacher_and_validation_has_the_cross_entropy():
    result = distill(steps=12, lr=0.01, precision="float32")
    assert result.val_loss < 0.8 * result.val_loss_before
    plain = tune("plain", steps=1, precision="float32")
    assert column(key="val_cross_entropy")[0] == pytest.approx(plain.val_loss_before, rel=1e-5)


def test_the_rows_decide_whose_answers_are_taught():
    def settings_of(name, **settings):
        distill(name, steps=1, eval_every=0, **settings)
        stored = json.loads(Path("runs", name, "run.json").read_text())["settings"]
        return stored["on_policy"], stored["beta"], bool(column(name, "completion_length"))

    assert settings_of("chats") == (False, 0, False)
    assert settings_of("prompts", **SAMPLING) == (True, 1, True)
    homespun.train(continue_from="chats", name="on", on_policy=True, max_new_tokens=4, steps=1, device="cpu")
    assert column("on", "completion_length")
    homespun.train(continue_from="on", name="off", on_policy=False, steps=1, device="cpu")
    assert column("off", "val_cross_entropy")


@pytest.mark.parametrize("device", CPUS)
def test_the_teacher_is_gone_before_the_student_is_loaded(monkeypatch, device):
    engines = []

    def open_alone(*arguments, **keywords):
        assert [engine() for engine in engines] == [None] * len(engines)
        engine = open_engine(*arguments, **keywords)
        engines.append(weakref.ref(engine))
        return engine

    monkeypatch.setattr("homespun.inference.loading.open_engine", open_alone)
    monkeypatch.setattr("homespun.training.engine_loader.open_engine", open_alone)
    gc.disable()
    try:
        distill(steps=1, device=device)
    finally:
        gc.enable()
    assert len(engines) == 2


def test_only_the_rows_that_runs_use_are_scored_and_each_once(scored):
    write_chats(count=19)
    write_chats("val.jsonl", count=1)
    settings = {"val_data": "val.jsonl", "eval_every": 0}
    distill("short", steps=2, **settings)
    assert len(scored) in (8, 9)  # the validation's chat is among the others
    distill("long", steps=12, **settings)
    assert len(scored) == 19
    distill("again", steps=2, seed=1, beta=0.5, method="qlora", **settings)
    assert len(scored) == 19


@pytest.mark.parametrize("device", CPUS)
@pytest.mark.parametrize("settings", [{}, SAMPLING], ids=["given", "sampled"])
def test_a_stopped_run_resumes_bit_for_bit(device, settings):
    settings = {"device": device, "steps": 3, **settings}
    distill("whole", **settings)
    interrupt(1, distill, **settings)
    if "data" not in settings:
        stored_file().unlink()
    distill(**settings)
    assert_same_run("whole", "run")


def test_a_stop_while_the_teacher_scores_loses_one_chunk_at_most(monkeypatch, scored):
    monkeypatch.setattr("homespun.training.teacher.CHUNK_TOKENS", 150)
    top_logprobs = LoadedTeacher.top_logprobs

    def stop_in_second_chunk(*arguments):
        if scored:
            signal.raise_signal(signal.SIGINT)
        return top_logprobs(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LoadedTeacher, "top_logprobs", stop_in_second_chunk)
        distill(steps=1)
    assert 0 < len(scored) < 9
    distill(steps=1)
    assert len(scored) == 9


def test_damaged_logprobs_are_noticed_and_computed_again():
    distill("whole", steps=1)
    with closing(sqlite3.connect(stored_file())) as database, database:
        database.execute("UPDATE examples SET entries = zeroblob(length(entries)) WHERE rowid IN (1, 2)")
    with pytest.raises(HomespunError, match=r"are damaged\. The same command"):
        distill(steps=1)
    distill(steps=1)
    assert column() == pytest.approx(column("whole"))

    stored_file().write_bytes(b"no database" * 100)
    with pytest.raises(HomespunError, match=r"are damaged\. The same command"):
        distill("last", steps=1)
    distill("last", steps=1)
    assert column("last") == column("whole")


def test_clean_keeps_the_logprobs_of_an_unfinished_run_only():
    interrupt(1, distill, steps=2)
    entry = stored_file().parent
    assert entry not in [Path(item.path) for item in homespun.clean().items]
    distill(steps=2)
    assert entry in [Path(item.path) for item in homespun.clean().items]


def test_a_resume_notices_a_changed_teacher_but_not_a_moved_one():
    interrupt(1, distill, steps=2)
    shutil.move("teacher", "moved")
    write_model("teacher", hidden_size=48)
    with pytest.raises(InputError, match="the content of teacher has changed"):
        distill(steps=2)
    assert distill(steps=2, teacher="moved").steps == 2


def test_a_run_teaches_a_new_model_on_plain_text():
    teacher = train("big", width=64, steps=2)
    with pytest.raises(InputError, match="is the teacher, so it cannot be this run too"):
        train("big", teacher="big", overwrite=True)
    with pytest.raises(InputError, match=r"has another tokenizer .* Add --tokenizer .*big"):
        train(teacher=teacher, vocab_size=280)
    train(teacher=teacher, steps=4, eval_every=2)
    first, last = column(key="val_loss")
    assert last < first


@pytest.mark.slow
@pytest.mark.parametrize("device", CPUS)
def test_a_quantized_teacher_gives_the_same_when_it_is_streamed(monkeypatch, caplog, device):
    teacher = tune("teaches", method="qlora", steps=1, lr=0.1, warmup=0, eval_every=0)
    distill("whole", **EXACT, teacher=teacher, device=device)
    stored_file().unlink()
    monkeypatch.setattr(InferencePlanner, "fits", lambda self, execution: bool(execution.offload.tables))
    monkeypatch.setattr("homespun.planning.inference.HEADROOM", 1e9)
    with caplog.at_level("INFO"):
        distill(**EXACT, teacher=teacher, device=device)
    assert "Offloading the teacher" in caplog.text
    assert column() == pytest.approx(column("whole"), rel=1e-4)


def test_a_plan_reads_no_weights_and_counts_the_teacher():
    for path in Path("teacher").glob("*.safetensors*"):
        path.unlink()
    settings = {"model": "base", "data": "chats.jsonl", "hardware": "m1-8gb"}
    plain = homespun.plan(**settings)
    assert homespun.plan(**settings, teacher="teacher").disk_bytes > plain.disk_bytes

    config = json.loads(Path("teacher/config.json").read_text())
    Path("teacher/config.json").write_text(json.dumps(config | {"hidden_size": 2**15, "intermediate_size": 2**17}))
    assert not homespun.plan(**settings, teacher="teacher").fits
    assert not homespun.plan(**settings, teacher="teacher", on_policy=True).fits


def test_a_teacher_with_another_tokenizer_is_refused_before_any_weights_are_read():
    write_corpus("corpus.jsonl", seed=1, documents=3)
    write_model("other")
    for path in Path().glob("*/*.safetensors*"):
        path.unlink()
    with pytest.raises(InputError, match=r"teacher, .*other, has another tokenizer .* For example, .* is \d+ for the"):
        distill(teacher="other")

    definition = json.loads(Path("teacher/tokenizer.json").read_text())
    definition["model"]["merges"] = []
    Path("teacher/tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(InputError, match="the same tokens, but split a text into them differently"):
        distill()


def test_another_chat_template_gets_a_warning(caplog):
    distill("same", steps=1)
    assert "chat template" not in caplog.text
    write_model("other", template=CHATML.replace("\n", ": "))
    distill(teacher="other", steps=1)
    assert "has another chat template than the student" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"beta": 2}, "goes from 0 .* to 1"),
        ({"temperature": 0.5}, "temperature would have no effect: on_policy is off"),
        ({"minutes": 1, "steps": None}, "cannot be in minutes"),
        ({"data": "corpus.jsonl", "on_policy": True}, "on_policy cannot be on: the data holds plain text"),
        ({"data": "prompts.jsonl", "on_policy": False}, "on_policy cannot be off: the data holds prompts"),
        ({"teacher": "nobody"}, "Cannot open the teacher: There is no run"),
        ({"teacher": "short"}, "has a context of 16 tokens"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    write_model("short", max_position_embeddings=16)
    with pytest.raises(InputError, match=message):
        distill(**settings)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, SAMPLING], ids=["given", "sampled"])
def test_two_processes_take_the_steps_of_one(settings):
    settings = {"precision": "float32", "steps": 2, **settings}
    distill("one", device="mlx:cpu", **settings)
    distill("two", device="mlx:cpu,mlx:cpu", **settings)
    for key in ("loss", "grad_norm", "val_loss"):
        assert column("two", key) == pytest.approx(column("one", key), rel=1e-4)
