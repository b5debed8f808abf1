"""What people see of a run under each objective: progress, the summary, plots, `list` and the doctor."""

import json
import math
import random
from dataclasses import replace
from pathlib import Path

import pytest
from chat_support import write_model
from preference_support import pairs
from support import flags, write_rows

import homespun
from homespun import charts
from homespun.diagnosis.learning import LearningWatch
from homespun.display.outcome import validation_lines
from homespun.display.progress import ProgressDisplay
from homespun.display.terminal import print_json
from homespun.runs.folder import RunFolder
from homespun.runs.manifest import RunManifest
from homespun.runs.metrics import write_metrics
from homespun.training.events import StepEvent
from homespun.training.launch import Trained
from homespun.training.outcome import watched

PACE = {"lr": 3e-5, "batch_size": 8}
SAMPLING = {"max_new_tokens": 64, "temperature": 1.0}
SETTINGS = {
    "sft": PACE,
    "dpo": PACE | {"objective": "dpo", "beta": 0.1, "nll_weight": 0.0},
    "simpo": PACE | {"objective": "simpo", "beta": 2.0, "nll_weight": 0.0},
    "kto": PACE | {"objective": "kto", "beta": 0.1},
    "grpo": PACE | SAMPLING | {"objective": "grpo", "beta": 0.04, "group_size": 8, "reward": ["exact"]},
    "distill": PACE | SAMPLING | {"objective": "distill", "beta": 1.0, "teacher": "big", "on_policy": True},
}
STEPS = 60


def healthy(objective, done, rng):
    """A step's own metrics, when the share `done` of the run is over. The noise is that of a batch of eight."""
    answers = {"completion_length": rng.gauss(40, 4), "truncated": rng.uniform(0, 0.4), "entropy": 0.8 - 0.7 * done}
    if objective == "grpo":
        reward = sum(rng.random() < 0.2 + 0.6 * done for _ in range(64)) / 64
        equal_groups = sum(rng.random() < 0.3 + 0.45 * done for _ in range(8)) / 8
        scores = {"reward": reward, "reward/exact": reward, "zero_variance": equal_groups, "kl": 0.4 * done}
        return {"loss": rng.gauss(0, 0.05)} | scores | answers
    if objective in ("sft", "distill"):
        return {"loss": rng.gauss(2 - done, 0.1)} | (answers if objective == "distill" else {})
    # The chosen answers lose probability too, as they do in most runs.
    length = rng.uniform(30, 120)
    chosen, rejected = -length * (1 + 0.6 * done), -length * (1 + 1.5 * done)
    rewards = [0.1 * (logprob + length) for logprob in (chosen, rejected)]
    if objective == "simpo":
        rewards = [2 * logprob / length for logprob in (chosen, rejected)]
    scores = {"chosen_logprob": chosen, "rejected_logprob": rejected, "margin": rewards[0] - rewards[1]}
    scores |= {"chosen_reward": rewards[0], "rejected_reward": rewards[1]}
    scores |= {"kl": 5 * done} if objective == "kto" else {"accuracy": min(rng.gauss(0.5 + 0.4 * done, 0.1), 1)}
    return {"loss": rng.gauss(0.69 - 0.5 * done, 0.03)} | scores


def records(objective, fault=None, since=31, seed=0):
    rng = random.Random(seed)
    for step in range(STEPS + 1):
        scores = healthy(objective, step / STEPS, rng) | (fault if fault and step >= since else {})
        if step:
            yield {"step": step, **scores, "tokens": 500, "seconds": 1.0, "memory_bytes": 1e9}
        if step % 20 == 0:
            row = {f"val_{name}".replace("val_acc", "val_preference_acc"): value for name, value in scores.items()}
            yield {"step": step, **row}


def manifest_of(objective, name="run", kind="pairs"):
    settings = SETTINGS[objective] | {"name": name, "data": [], "val_data": []}
    return RunManifest(settings, [], {}, {"model_type": "llama"}, True, None, None, {}, data_kind_name=kind)


def write_run(name, objective, path=None, **options):
    folder = RunFolder(Path(path or f"runs/{name}"))
    folder.path.mkdir(parents=True)
    folder.write_manifest(manifest_of(objective, name))
    write_metrics(folder.metrics, records(objective, **options))
    return folder


def diagnose(objective, *arguments, **options):
    """Every cause that was found at any step."""
    watch = LearningWatch(SETTINGS[objective])
    found = {}
    for record in records(objective, *arguments, **options):
        watch.add(record)
        found |= {finding.cause: finding for finding in watch.findings}
    return found


@pytest.mark.parametrize(
    ("objective", "fault", "cause", "evidence", "fix"),
    [
        ("grpo", {"entropy": 0.002}, "entropy-collapse", "0.0020 nats", "--lr 1e-05"),
        ("grpo", {"zero_variance": 1.0}, "no-variance", "100% of the groups", "--group-size 16"),
        ("grpo", {"kl": 3.0}, "runaway-kl", "3 nats", "--beta 0.08"),
        ("grpo", {"truncated": 0.9}, "truncation", "90% of the answers", "--max-new-tokens 128"),
        ("distill", {"truncated": 0.9}, "truncation", "at 64 tokens", "--max-new-tokens 128"),
        ("dpo", {"chosen_logprob": -400, "chosen_reward": -35}, "chosen-collapse", "them -50.0", "--nll-weight"),
        ("kto", {"chosen_logprob": -400, "chosen_reward": -35}, "chosen-collapse", "was -400.0", "--lr 1e-05."),
        ("simpo", {"chosen_reward": -10}, "chosen-collapse", "-5.00 per token", "--nll-weight"),
    ],
)
def test_the_doctor_names_each_fault(objective, fault, cause, evidence, fix):
    assert list(diagnose(objective, fault)) == [cause]
    write_run("run", objective, fault=fault)
    [finding] = homespun.doctor("run").findings
    assert (finding.cause, finding.step in range(31, 41)) == (cause, True)
    assert evidence in finding.evidence
    assert fix in finding.fix


@pytest.mark.parametrize("objective", ["dpo", "simpo", "kto", "grpo", "distill"])
def test_healthy_runs_raise_no_alarm(objective):
    assert not any(diagnose(objective, seed=seed) for seed in range(20))


def test_a_solved_task_is_no_collapse_unless_there_was_nothing_to_learn():
    solved = {"reward": 1.0, "reward/exact": 1.0, "zero_variance": 1.0, "entropy": 0.001}
    assert not diagnose("grpo", solved)
    assert "no-variance" in diagnose("grpo", solved, since=0)


def test_a_run_warns_once_and_remembers_its_steps_after_a_resume(caplog):
    folder = write_run("run", "grpo", fault={"kl": 3.0})
    events = [StepEvent(record, STEPS, 0.0) for record in records("grpo", {"kl": 3.0}) if record["step"] > STEPS - 3]
    assert list(watched(events, folder)) == events
    [warning] = caplog.messages
    assert warning.startswith("runaway-kl: In the last 10 steps")


@pytest.mark.parametrize(
    ("objective", "leader", "detail"),
    [
        ("grpo", "reward", "groups without variance"),
        ("dpo", "preference accuracy", "chosen log-probability"),
        ("kto", "margin", "KL"),
        ("distill", "loss", "truncated"),
    ],
)
def test_progress_leads_with_what_the_objective_is_about(objective, leader, detail, capsys):
    validation, step, *_ = records(objective)
    with ProgressDisplay() as display:
        display.update(StepEvent(validation | {"samples": {"Hi?": "\x1b[2J" + "la" * 5000}}, STEPS, 0.0))
        display.update(StepEvent(step, STEPS, 0.0))
    validation_line, sample_line, step_line = capsys.readouterr().err.splitlines()
    assert validation_line.startswith(f"step 0  validation {leader} ")
    assert sample_line.startswith(r"  'Hi?' -> '\x1b[2Jlala") and len(sample_line) < 500
    assert step_line.startswith(f"step 1/{STEPS}  {leader} ")
    assert detail in step_line
    assert ("loss" in validation_line + step_line) == (objective != "grpo")


@pytest.mark.parametrize(
    ("objective", "before", "after", "rows", "last_line"),
    [
        ("grpo", {"loss": -0.25, "reward": 0.25}, {"loss": -0.25, "reward": 0.25}, 40, "Nothing was gained"),
        ("grpo", {"loss": 0.0, "reward": 0.0}, {"loss": -0.5, "reward": 0.5}, 40, "beyond chance"),
        ("distill", {"loss": 0.4}, {"loss": 0.399}, 40, "Nothing was gained"),
        ("distill", {"loss": 0.4}, {"loss": 0.2}, 40, "teacher  0.400 before, 0.200 after"),
        ("dpo", {"loss": 0.69, "preference_accuracy": 0.5}, {"loss": 0.6, "preference_accuracy": 0.7}, 10, "no gain"),
        ("dpo", {"loss": 0.69, "preference_accuracy": 0.5}, {"loss": 0.6, "preference_accuracy": 0.7}, 40, "0.600"),
    ],
)
def test_the_summary_says_when_nothing_was_gained(objective, before, after, rows, last_line):
    result = Trained("run", Path("run"), 1, 1, 1.0, 0.0, after["loss"], None, objective=objective, val_examples=rows)
    result = replace(result, val_scores=after, val_scores_before=before)
    lines = list(validation_lines(result, manifest_of(objective)))
    assert f"on {rows} held-out pairs" in lines[0]
    assert last_line in lines[-1]


def test_json_has_no_nan(capsys):
    print_json({"losses": [1.0, math.nan], "more": {"loss": -math.inf}})
    assert json.loads(capsys.readouterr().out) == {"losses": [1.0, None], "more": {"loss": None}}


def test_runs_share_axes_only_if_they_measure_the_same(monkeypatch):
    for name, objective in (("first", "dpo"), ("second", "dpo"), ("simple", "simpo"), ("rl", "grpo")):
        write_run(name, objective)
    write_run("tuned", "sft", "runs/rl/parent")
    figures = []
    monkeypatch.setattr(charts, "_save", lambda figure, path: figures.append(figure))
    homespun.plot("rl", "first", "simple", "second")
    leading = [axes for axes in figures[0].axes if axes.get_legend() and axes.lines]
    assert [(axes.get_title(), [text.get_text() for text in axes.get_legend().get_texts()]) for axes in leading] == [
        ("Reward", ["rl"]),
        ("Preference accuracy", ["first", "second"]),
        ("Preference accuracy", ["simple"]),
    ]
    assert leading[0].lines[0].get_xdata()[0] == 500


def test_a_grpo_run_from_its_command_to_its_card(cli):
    write_model()
    Path("rewards.py").write_text("def constant(completions, **others):\n    return [-2.0] * len(completions)\n")
    data = write_rows("prompts.jsonl", [{"prompt": pair["prompt"]} for pair in pairs(3)])
    settings = {"model": "base", "data": data, "val_data": data, "reward": "rewards.py:constant", "device": "cpu"}
    options = flags(**settings, name="run", steps=1, batch_size=1, group_size=2, max_new_tokens=2)

    status, out, err = cli("train", *options)
    assert status == 0, err
    assert "3 held-out prompts" in out and "-2.000 before, -2.000 after" in out and "Nothing was gained" in out
    result = json.loads(cli("train", *options, "--json")[1], parse_constant=pytest.fail)
    assert (result["objective"], result["val_scores"]["reward"], result["bits_per_byte"]) == ("grpo", -2.0, None)
    assert "reward -2.0000" in cli("list")[1]

    homespun.export("run", out_path="adapter", format="adapter")
    card = Path("adapter/README.md").read_text()
    assert "| Validation reward | -2.0000 |" in card and "loss" not in card

    status, _, err = cli("find-lr", *flags(**settings))
    assert (status, "objective grpo" in err) == (2, True)
