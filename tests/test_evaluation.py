"""Multiple-choice files and lm-eval's tasks, against lm-eval on transformers."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support import CPUS, train, write_rows

import homespun

WORDS = ["wool", "flax.", "soft café silk", "The weaver", "spins", "folds flax", "A spinner cards"]


@pytest.fixture
def questions(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    rng = random.Random(1)
    rows = [
        {
            "question": " ".join(rng.choices(WORDS, k=rng.randint(1, 12))) + "?",
            "choices": {"text": rng.sample(WORDS, count := rng.randint(3, 5)), "label": list("ABCDE"[:count])},
            "answerKey": rng.choice("ABC"),
        }
        for _ in range(40)
    ]
    for row in rows[::2]:  # a long answer of likely tokens, which wins only when length is allowed for
        row["choices"]["text"]["ABC".index(row["answerKey"])] = "The weaver spins soft café silk. " * 2
    write_rows("questions.jsonl", rows)
    train(steps=30, lr=0.02, seq_len=48)
    return rows


def write_task(name, **fields):
    source = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}}}
    Path(f"{name}.yaml").write_text(yaml.safe_dump(source | {"test_split": "test"} | fields))
    return f"{name}.yaml"


def like_arc():
    return write_task(
        "like_arc",
        output_type="multiple_choice",
        doc_to_text="Question: {{question}}\nAnswer:",
        doc_to_target="{{choices.label.index(answerKey)}}",
        doc_to_choice="{{choices.text}}",
        metric_list=[{"metric": "acc"}, {"metric": "acc_norm"}],
    )


def test_scores_equal_lm_evals_own(questions, cli):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    text = {"doc_to_text": "", "doc_to_target": "{{question * 3}}"}
    write = {
        "doc_to_text": "The weaver",
        "doc_to_target": "cards spins folds wool flax silk",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 9},
    }
    tasks = [
        like_arc(),
        write_task("rolling", output_type="loglikelihood_rolling", **text, metric_list=[{"metric": "bits_per_byte"}]),
        write_task("writing", output_type="generate_until", **write, metric_list=[{"metric": "chrf"}]),
    ]
    theirs = HFLM(str(homespun.export("run", "out")), device="cpu", batch_size=16)
    expected = lm_eval.simple_evaluate(
        theirs, tasks=tasks, task_manager=TaskManager(include_defaults=False), bootstrap_iters=0
    )["results"]
    ours = homespun.eval("run", tasks=tasks)
    for task, metric in (
        ("like_arc", "acc"),
        ("like_arc", "acc_norm"),
        ("rolling", "bits_per_byte"),
        ("writing", "chrf"),
    ):
        assert ours.tasks[task][metric] == pytest.approx(expected[task][f"{metric},none"], rel=1e-5)
    assert ours.acc != ours.acc_norm and ours.tasks["writing"]["chrf"] > 0
    for device in CPUS:
        local = json.loads(cli("eval", "--run", "run", "--data", "questions.jsonl", "--device", device, "--json")[1])
        assert (local["acc"], local["acc_norm"], local["questions"]) == (ours.acc, ours.acc_norm, 40)

    plain = [
        {"question": row["question"], "choices": row["choices"]["text"], "answer": "ABC".index(row["answerKey"])}
        for row in questions
    ]
    assert homespun.eval("run", write_rows("plain.jsonl", plain)).acc == ours.acc
    with pytest.raises(homespun.InputError, match="line 2"):
        homespun.eval("run", write_rows("bad.jsonl", [plain[0], plain[1] | {"answer": 9}]))


def test_an_export_runs_under_mlx_lms_commands(questions):
    import lm_eval
    from lm_eval.tasks import TaskManager
    from mlx_lm.evaluate import MLXLM

    path = str(homespun.export("run", "out", format="mlx"))
    command = [
        sys.executable,
        "-m",
        "mlx_lm",
        "generate",
        "--model",
        path,
        "--prompt",
        "The weaver",
        "--max-tokens",
        "6",
        "--verbose",
        "false",
    ]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert text.strip() == homespun.generate("run", "The weaver", temperature=0, max_tokens=6).strip() != ""
    # What `mlx_lm evaluate` runs, without the seconds that it spends listing tasks.
    theirs = lm_eval.simple_evaluate(MLXLM(path), tasks=[like_arc()], task_manager=TaskManager(include_defaults=False))
    ours = homespun.eval("run", "questions.jsonl", seq_len=512)
    assert theirs["results"]["like_arc"]["acc,none"] == pytest.approx(ours.acc, abs=1 / 39)
