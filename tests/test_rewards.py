"""The built-in metrics, and users' functions with TRL's reward signature."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pytest
from chat_support import CHATML, chat
from support import write_rows

from homespun.data.chat_template import ChatTemplate
from homespun.data.prompts import read_prompts
from homespun.data.readers.rows import ReadOptions, RowStats
from homespun.data.tokenizer_training import byte_tokenizer
from homespun.errors import HomespunError, InputError
from homespun.rewards.answers import Answer, generated_answer
from homespun.rewards.base import Progress
from homespun.rewards.functions import open_reward
from homespun.rewards.metrics import choose_metric

TOKENIZER = byte_tokenizer({})
CALL = {"name": "weigh", "arguments": {"item": "wool", "kilos": 2}}
CALLING = {"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [CALL]}]}
SUMS = [{"prompt": f"{number} + 1?", "Result": number + 1} for number in range(3)]


def score(reward, rows, texts, template=None, columns=None):
    options = ReadOptions(skip_bad_rows=False, columns=columns or {})
    rows = list(read_prompts([Path(write_rows("rows.jsonl", rows))], options, RowStats()))
    template = ChatTemplate(TOKENIZER.replace(chat_template=template))
    answers = [generated_answer(text, [7, 8], row, template) for text, row in zip(texts, rows, strict=True)]
    reward = open_reward(reward, "metric")
    reward.check(rows)
    return reward(rows, answers, Progress(5, 10))


@pytest.mark.parametrize(
    ("metric", "reference", "right", "wrong"),
    [
        ("exact", "Wool", ["Wool", " Wool\n", "<think>Flax?</think>\nWool"], ["wool", "Wool.", "", "<think>Wool"]),
        ("exact", "<think>Hm.</think>Wool", ["Wool", "[THINK]So.[/THINK]Wool", "So.</think>Wool"], ["Hm."]),
        ("contains", "no", ["No.", "I say NO, sir"], ["I know", "none", "<think>no</think>yes", ""]),
        ("contains", "New  York", ["in new\nyork"], ["New Yorker"]),
        ("contains", "4", ["It is 4.", "3, 4, 5"], ["42", "4.5", "0.4", "4,000"]),
        ("contains", "东京", ["我住在东京市"], ["京东"]),
        ("number", "1200", ["$1,200.00", "3 x 400 = 1200.", "1.2e3", r"\boxed{1200} in 3 steps"], ["1200 or 7", "no"]),
        ("number", "2 + 5 = 7\n#### 7", ["#### 7\nin 2 steps", "#### 1. Add\n7", "10-7", "...7"], ["-7", "0.7", "17"]),
        ("number", "-0.5", ["-.5", "x = \u22121/2", r"-\frac{1}{2}", "-$0.50"], ["0.5", "-5", "1/0"]),
        ("number", "9007199254740993", ["9007199254740993"], ["9007199254740992", "9" * 5000]),
        (
            "json",
            '{"a": 1, "b": [true]}',
            ['{"b":[true],"a":1.0}', 'Here:\n```json\n{"a": 1, "b": [true]}\n```'],
            ['{"a": true, "b": [1]}', '{"a": "1", "b": [true]}', '{"a": 1}', '{"a": 1, "b": [true]} ok', "[" * 9999],
        ),
    ],
)
def test_a_metric(metric, reference, right, wrong):
    rewards = score(metric, [chat("?", reference)] * len(right + wrong), right + wrong)
    assert dict(zip(right + wrong, rewards.values, strict=True)) == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize("metric", ["number", "json"])
def test_a_reference_that_the_metric_cannot_read_is_named(metric):
    with pytest.raises(InputError, match=r"rows.jsonl, line 2.*'many'"):
        score(metric, [chat("?", "3"), chat("?", "many")], ["3", "3"])


@pytest.mark.parametrize(
    ("references", "name"),
    [
        (['{"a": 1}', "[2]"], "json"),
        (["12", "-1,000.5", "So it is\n#### 3"], "number"),
        (["12", "12 sheep"], "exact"),
        (["true", "false"], "exact"),
        (["#### 1. Wash the wool"], "exact"),
    ],
)
def test_the_default_metric(references, name):
    assert choose_metric([Answer(text) for text in references])[0].name == name


def test_tool_calls_are_compared_by_name_and_arguments():
    right = '<tool_call>{"arguments": {"kilos": 2, "item": "wool"}, "name": "weigh"}</tool_call>'
    texts = [right, "Let me see. " + right, right.replace("2", "3"), right * 2, ""]
    assert score("exact", [CALLING] * 5, texts).values == [1, 1, 0, 0, 0]


def test_a_call_that_the_reference_spells_out_is_text():
    text = json.dumps([CALL])
    assert score("json", [{"prompt": "?", "completion": text, "tools": [{"name": "weigh"}]}], [text]).values == [1]


def test_tool_calls_in_a_templates_own_syntax():
    calls = "{% for c in m.tool_calls or [] %}[{{ c.function.name }}({% for k, v in c.function.arguments.items() %}"
    calls += "{{ k }}={{ v }} {% endfor %})]{% endfor %}{{ eos_token }}"
    texts = ["[weigh(item=wool kilos=2)]", "[weigh(item=wool kilos=3)]", "[weigh(item=wool kilos=1)]" * 2]
    texts.append(texts[1] + texts[0])
    assert score("json", [CALLING] * 4, texts, CHATML.replace("<|im_end|>", calls)).values == [1, 0, 0, 0]


def test_a_function_gets_trls_keywords_and_the_files_own_columns():
    given = {}

    def reward(**keywords):
        given.update(keywords)
        keywords["log_extra"]("length", [1, 2, 3])
        keywords["log_metric"]("parsed", 0.5)
        return np.array([1, 0.5, 0])

    rewards = score(reward, SUMS, ["1", "<think>Hm.</think>2", "x"], columns={"completion": "result"})
    assert (rewards.values, rewards.extras, rewards.logged) == ([1, 0.5, 0], {"length": [1, 2, 3]}, {"parsed": 0.5})
    assert given["prompts"] == ["0 + 1?", "1 + 1?", "2 + 1?"]
    assert given["completions"] == ["1", "<think>Hm.</think>2", "x"]
    assert given["final_answers"] == ["1", "2", "x"]
    assert given["completion_ids"] == [[7, 8]] * 3
    assert (given["Result"], given["references"]) == ([1, 2, 3], ["1", "2", "3"])
    assert (given["trainer_state"].global_step, given["trainer_state"].max_steps) == (5, 10)


def test_one_of_trls_own_functions_scores_chats():
    from trl.rewards import think_format_reward

    rows = [{"prompt": [{"role": "user", "content": "?"}]}] * 2
    assert score(think_format_reward, rows, ["<think>Hm.</think>2", "2"]).values == [1, 0]


def test_a_chats_last_answer_is_the_reference():
    row = chat("One?", "1", "Two?", "2") | {"system": "Count."}

    def reward(prompts, references):
        assert prompts == [[{"role": "system", "content": "Count."}, *row["messages"][:3]]]
        return [references == ["2"]]

    assert score(reward, [row], ["2"]).values == [1]


def test_an_async_function_in_a_file_works_inside_a_running_loop():
    Path("mine.py").write_text(
        "import asyncio\n"
        "async def close(completions, Result, **_):\n"
        "    await asyncio.sleep(0)\n"
        "    return [-abs(int(text) - result) if text else None for text, result in zip(completions, Result)]\n"
    )

    async def notebook_cell():
        return score("mine.py:close", SUMS, ["1", "5", ""])

    assert asyncio.run(notebook_cell()).values == [0, -3, None]
    assert not Path("__pycache__").exists()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: [int(text) for text in completions], r"rows.jsonl, line 2: <lambda> raised ValueError"),
        (lambda: [1, 1, float("nan")], r"rows.jsonl, line 3: <lambda> returned nan"),
        (lambda: ["1", 1, 1], r"line 1: <lambda> returned '1'"),
        (lambda: [1, 1], r"returned a list of 2 for the 3 rows from rows.jsonl, line 1"),
        (lambda: 1.0, r"returned 1.0 for the 3 rows"),
        (lambda log_extra: log_extra("why", ["?"]) or [1] * 3, r"log_extra, as `why`, a list of 1"),
    ],
)
def test_a_function_that_fails_is_named_with_its_row(function, message):
    with pytest.raises(HomespunError, match=message) as caught:
        score(function, SUMS, ["1", "two", "3"])
    assert caught.value.status == 1


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("exakt", "Did you mean exact"),
        ("mine.py", "FILE.py:NAME"),
        ("gone.py:reward", "there is no file gone.py"),
        ("mine.py:rewrad", "Did you mean reward"),
        ("broken.py:reward", "SyntaxError"),
        ("mine.py:reward", "'solution'.*Result"),
    ],
)
def test_a_reward_that_cannot_work_is_refused(reward, message):
    Path("mine.py").write_text("def reward(completions, solution, **_): ...")
    Path("broken.py").write_text("def reward(")
    with pytest.raises(InputError, match=message):
        score(reward, SUMS, ["1", "2", "3"])
