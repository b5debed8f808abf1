"""GRPO against TRL's trainer and against itself, and what becomes of a run whose reward is of no use."""

import copy
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from chat_support import chat, tune, write_model
from preference_support import watching_steps
from support import GPUS, assert_same_run, checkpoint, column, interrupt, metrics, posix, write_rows

import homespun
from homespun.errors import HomespunError, InputError
from homespun.rewards.time_limit import TimedOut, TimeLimit
from homespun.training.policy import TrainedPolicy

PROMPTS = [{"prompt": chat("The weaver " * (1 + n % 4) + f"{n}?")["messages"], "number": n} for n in range(4)]
EVEN = "def even(completion_ids, **_):\n    return [sum(i % 2 == 0 for i in ids) / 8 for ids in completion_ids]\n"


@pytest.fixture(autouse=True)
def base(workplace):
    write_rows("prompts.jsonl", PROMPTS)
    Path("mine.py").write_text(EVEN)
    return write_model()


def reinforce(name="run", **settings):
    usual = {"data": "prompts.jsonl", "reward": "mine.py:even", "group_size": 4, "max_new_tokens": 6, "steps": 3}
    return tune(name, **usual | {"lr": 3e-3, "warmup": 0, "precision": "float32"} | settings)


def assert_same_gradient(ours, theirs, tolerance):
    largest = max(np.abs(grad).max() for grad in theirs.values())
    assert largest > 1e-4
    for name, grad in theirs.items():
        np.testing.assert_allclose(ours[name], grad, rtol=0, atol=tolerance * largest, err_msg=name)


def patchy(completion_ids, number, log_metric, **_):
    """One group has no variance, and in another some answers get no reward from any function."""
    log_metric("longest", max(map(len, completion_ids)))
    rewards = {0: lambda ids: 1.0, 1: lambda ids: ids[1] / 100 if ids[0] % 2 else None}
    return [rewards.get(n, lambda ids: ids[-1] % 5)(ids * 2) for ids, n in zip(completion_ids, number, strict=True)]


@pytest.mark.parametrize("beta", [0.0, 0.3])
def test_loss_and_gradient_are_those_of_trls_grpo(beta, base, monkeypatch):
    import datasets
    import torch
    import transformers
    import trl

    sampled = {}
    sample = TrainedPolicy.sample

    def remember(policy, prompts, step, *options):
        sampled[step] = sample(policy, prompts, step, *options)
        return sampled[step]

    def length(completion_ids, number, **_):
        return [len(ids) if n > 1 else None for ids, n in zip(completion_ids, number, strict=True)]

    monkeypatch.setattr(TrainedPolicy, "sample", remember)
    settings = {"beta": beta, "reward_weights": [1.0, -0.1]}
    with watching_steps() as steps:
        reinforce(reward=[patchy, length], method="full", steps=2, group_size=6, max_new_tokens=48, **settings)
    samples = [sample for group in sampled[2] for sample in group]

    model = copy.deepcopy(base)
    model.load_state_dict({name: torch.tensor(values) for name, values in steps[1].weights.items()}, strict=False)
    model.config._name_or_path = "base"  # from which TRL loads its reference
    settings |= {"output_dir": "trl", "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    config = trl.GRPOConfig(**settings, num_generations=6, per_device_train_batch_size=24, max_completion_length=48)
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    trainer = trl.GRPOTrainer(model, [patchy, length], config, datasets.Dataset.from_list(PROMPTS), None, tokenizer)
    answers = [sample.token_ids + [tokenizer.pad_token_id] * (48 - len(sample.token_ids)) for sample in samples]
    model.generate = lambda input_ids, **_: torch.cat([input_ids, torch.tensor(answers)], dim=1)
    model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([PROMPTS[sample.example.source] for sample in samples])
    loss = trainer.compute_loss(model, inputs)
    loss.backward()

    ours = metrics()[1]
    assert ours["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same_gradient(steps[1].grads, {name: weight.grad.numpy() for name, weight in model.named_parameters()}, 1e-4)
    names = {
        "reward/patchy": "rewards/patchy/mean",
        "reward/length": "rewards/length/mean",
        "logged/longest": "longest",
        "zero_variance": "frac_reward_zero_std",
        "completion_length": "completions/mean_length",
        "truncated": "completions/clipped_ratio",
    }
    for name in ["reward", "reward_std", "entropy", *names, *(["kl"] if beta else [])]:
        assert ours[name] == pytest.approx(trainer._metrics["train"][names.get(name, name)][0], rel=1e-4), name
    assert 0 < ours["truncated"] < 1 and ours["zero_variance"] >= 0.25 and ours.get("kl", 1) > 1e-3


@pytest.mark.parametrize(
    ("device", "method", "beta"),
    [
        ("mlx:cpu", "lora", 0.0),
        pytest.param("mlx:cpu", "qlora", 0.1, marks=pytest.mark.slow),
        pytest.param("mlx:cpu", "full", 0.1, marks=pytest.mark.slow),
        *(pytest.param(*gpu.values, "lora", 0.1, marks=gpu.marks) for gpu in GPUS),
    ],
)
def test_neither_back_end_nor_micro_batch_nor_offloading_matters(device, method, beta):
    settings = {"method": method, "beta": beta, "steps": 2, "optimizer": "sgd", "lr": 0.05, "eval_every": 0}
    places = {"whole": {"micro_batch": 16}, "apart": {"micro_batch": 1}, "other": {"device": device}}
    if method != "full":
        places["offloaded"] = {"offload": "on"}
    grads = {}
    for name, place in places.items():
        with watching_steps() as steps:
            reinforce(name, **settings, **place)
        grads[name] = steps[1].grads
        for key in ("loss", "reward", "entropy"):
            assert column(name, key) == pytest.approx(column("whole", key), abs=1e-4)
        assert_same_gradient(grads[name], grads["whole"], tolerance=1e-3)


def test_reward_rises_and_a_resume_changes_nothing():
    settings = {"steps": 8, "method": "full", "beta": 0.01, "eval_every": 4, "group_size": 6}
    reinforce("whole", **settings)
    interrupt(3, reinforce, **settings)
    reinforce(**settings)
    assert_same_run("run", "whole")
    before, *_, after = metrics(key="val_reward")
    assert after["val_reward"] == -after["val_loss"] > before["val_reward"]
    assert list(after["samples"]) == [row["prompt"][0]["content"] for row in PROMPTS[:3]]


def test_answers_follow_from_the_seed_the_step_and_the_temperature():
    def answers(name, **settings):
        seen = []

        def reward(completion_ids, trainer_state):
            seen.append((trainer_state.global_step, trainer_state.max_steps, frozenset(map(tuple, completion_ids))))
            return range(len(completion_ids))

        reinforce(name, reward=reward, steps=2, lr=1e-12, eval_every=0, **settings)
        _, first, second = seen[:3]  # after the trial
        assert (first[:2], second[:2]) == ((0, 2), (1, 2))
        return first[2], second[2]

    first, second = answers("plain")
    assert len(first | second | answers("other", seed=7)[0]) == 3 * 16
    assert answers("dropout", lora_dropout=0.5)[0] == first
    assert len(answers("cold", temperature=1e-6)[0]) == 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("mlx:cpu", marks=pytest.mark.slow)])
def test_equal_rewards_are_pointed_out_and_change_nothing(device, caplog):
    write_rows("sums.jsonl", [{"question": f"{n} + 1?", "answer": f"It is {n + 1}"} for n in range(4)])
    with watching_steps() as steps:
        reinforce(data="sums.jsonl", reward="exact", steps=2, device=device)
    assert re.search(
        r"the same reward.*raise --max-new-tokens. At \S*sums.jsonl, line \d, the answer .* got 0", caplog.text
    )
    assert column(key="zero_variance") == [1, 1] and column(key="grad_norm") == [0, 0]
    np.testing.assert_equal(steps[1].weights, steps[0].weights)
    assert homespun.compare("run", data="sums.jsonl", device=device).metric == "exact"


def failing(fault):
    return (
        "import sys, time\n"
        "def even(completion_ids, number, trainer_state, **_):\n"
        "    rewards = [sum(i % 2 == 0 for i in ids) / 8 for ids in completion_ids]\n"
        "    if trainer_state.global_step == 2 and 2 in number:\n"
        f"        rewards[number.index(2)] = {fault}\n"
        "    return rewards\n"
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", r"raised ZeroDivisionError: division by zero \(mine.py, line 5\)"),
        pytest.param("float('nan')", "returned nan", marks=pytest.mark.slow),
        pytest.param("sys.exit(0)", "raised SystemExit", marks=pytest.mark.slow),
        pytest.param("time.sleep(99)", "did not return within the reward_timeout", marks=pytest.mark.slow),
    ],
)
def test_a_reward_that_fails_stops_the_run_which_goes_on_once_it_is_mended(fault, message):
    reinforce("whole", steps=4, eval_every=0)
    Path("mine.py").write_text(failing(fault))
    with pytest.raises(HomespunError, match=f"prompts.jsonl, line 3: even {message}.*step 2 is intact") as caught:
        reinforce(steps=4, eval_every=0, reward_timeout=0.4)
    assert caught.value.status == 1

    Path("mine.py").write_text("def even(")
    with pytest.raises(InputError, match="SyntaxError"):
        reinforce(steps=4, eval_every=0)
    Path("mine.py").write_text(EVEN)
    interrupt(3, reinforce, steps=4, eval_every=0)
    Path("mine.py").write_text(EVEN.replace("8", "9"))
    with pytest.raises(InputError, match=r"the content of reward has changed.*--continue-from run --reward"):
        reinforce(steps=4, eval_every=0)
    Path("mine.py").write_text(EVEN)
    reinforce(steps=4, eval_every=0)
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_two_processes_train_as_one_and_fail_together():
    settings = {"steps": 4, "eval_every": 0, "optimizer": "sgd", "lr": 0.05}
    reinforce("alone", **settings)
    Path("mine.py").write_text(failing("1 / 0"))
    with pytest.raises(HomespunError, match=r"line 3: even raised ZeroDivisionError"):
        reinforce(device="cpu,cpu", **settings)
    assert checkpoint().state.step == 2
    for key in ("loss", "grad_norm", "reward", "reward_std", "reward/even", "zero_variance"):
        assert column(key=key) == pytest.approx(column("alone", key)[:2], abs=1e-4)


def test_a_function_is_known_by_its_code():
    interrupt(1, reinforce, reward=lambda completions: range(len(completions)))
    with pytest.raises(InputError, match="the content of reward has changed"):
        reinforce(reward=lambda completions: range(1, len(completions) + 1))
    assert reinforce(reward=lambda completions: range(len(completions))).steps == 3
    with pytest.raises(InputError, match=r"Put the function in a file"):
        reinforce("two", reward=patchy, device="cpu,cpu")


def test_a_file_that_only_a_run_names_is_not_run():
    reinforce(steps=1)
    assert homespun.train(continue_from="run", name="more", steps=1, device="cpu").steps == 1
    Path("mine.py").write_text(EVEN + "open('ran', 'w').close()\n")
    with pytest.raises(InputError, match="you have not run on this machine"):
        homespun.train(continue_from="run", name="again", steps=1, device="cpu")
    assert not Path("ran").exists()
    homespun.train(continue_from="run", name="again", steps=1, device="cpu", trust_remote_code=True)
    assert Path("ran").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": "number"}, "line 1 has no answer for the reward `number`"),
        ({"reward_weights": [1, 2]}, "2 numbers for 1 reward"),
        ({"reward": "gone.py:even"}, "there is no file"),
        ({"reward": lambda solution: []}, "cannot be called.*number"),
        ({"reward": None}, "Prompts without answers need a --reward"),
        ({"seq_len": 64, "max_new_tokens": 60}, "too long for seq_len 64 with max_new_tokens 60: 4"),
        ({"train_on": "all"}, "train_on would have no effect"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        reinforce(**settings)
    assert not Path("runs/run").exists()


def test_a_prompt_may_have_any_other_columns():
    rows = [
        {"prompt": "One?", "answer": [1, "one"], "text": "A"},
        {"prompt": "Two?", "Level": {"hard": True}},
        {"prompt": "Three? " * 40},
    ]
    settings = {"data": write_rows("odd.jsonl", rows), "seq_len": 64, "max_new_tokens": 6}
    shown = homespun.preview(model="base", reward="mine.py:even", **settings)
    assert (shown.kept, shown.dropped, shown.unused_columns) == (2, 1, {})
    assert shown.examples[0].text.endswith("One?<|im_end|>\n<|im_start|>assistant\n")

    def reward(prompts, answer, Level):
        expected = {"One?": ([1, "one"], None), "Two?": (None, {"hard": True})}
        assert list(zip(answer, Level, strict=True)) == [expected[prompt] for prompt in prompts]
        return range(len(prompts))

    assert reinforce(reward=reward, batch_size=1, steps=2, **settings).steps == 2


@posix
def test_a_time_limit_ends_work_that_holds_the_gil_and_leaves_it_its_own_alarm():
    def backtrack():
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # which only the main thread may do
        return re.match("(a+)+$", "a" * 64 + "b")

    limit = TimeLimit(0.1, check_in=lambda: None)
    with pytest.raises(TimedOut):
        limit.run(backtrack)
    with ThreadPoolExecutor() as pool:  # as on Windows
        assert pool.submit(limit.run, lambda: 7).result() == 7
        with pytest.raises(TimedOut):
            pool.submit(limit.run, lambda: time.sleep(5)).result()
