"""`homespun compare`, against an independent count with transformers and peft."""

import json
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from chat_support import CHATML, chat, tune, write_model
from support import built_once, column, train, write_corpus, write_rows
from vision_support import write_vision_model

import homespun
from homespun.comparing import general_text, measuring
from homespun.errors import InputError
from homespun.inference.generator import Generator

COLUMNS = "prompt=Ask,completion=Reply"
ROWS = [{"Ask": f"{('The weaver', 'Our dyer')[n % 2]} {n}?", "Reply": ("wool", "flax")[n % 2]} for n in range(40)]
NEW_ROWS = [row | {"Ask": row["Ask"].replace("?", "7?")} for row in ROWS[10:20]]
NEW_ROWS[3]["Reply"] = NEW_ROWS[4]["Reply"] = "silk"  # which no model has learned
QUICK = {"device": "cpu", "max_tokens": 4}


@pytest.fixture(autouse=True)
def short_general_text(workplace, monkeypatch):
    Path("general.txt").write_text(general_text.BUILT_IN.read_text(encoding="utf-8")[:200])
    monkeypatch.setattr(general_text, "BUILT_IN", Path("general.txt").absolute())


@pytest.fixture
def run():
    """It has learned who has wool and who has flax. Its base and its data stay in the folder where it was trained."""

    def build():
        write_model()
        return tune(data=write_rows("rows.jsonl", ROWS), columns=COLUMNS, steps=40, lr=0.01).path

    write_rows("new.jsonl", NEW_ROWS)
    built_once("compared run", build, {"runs": "runs"})
    return json.loads(Path("runs/run/run.json").read_text())["settings"]


@pytest.fixture
def asked(monkeypatch):
    """For each model, the text of its first prompt, and its stop strings."""
    calls = []

    class RecordingGenerator(Generator):
        def complete(self, chats, sampler):
            calls.append((self.template.render_prompt(chats[0]), sampler.stop))
            return super().complete(chats, sampler)

    monkeypatch.setattr(measuring, "Generator", RecordingGenerator)
    return calls


def answers(path="runs/run/answers.jsonl"):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize("device", ["cpu", "mlx:cpu"])
def test_scores_equal_an_independent_count(run, cli, device):
    status, out, err = cli("compare", "run", "--data", "new.jsonl", "--device", device, "--max-tokens", 6, "--json")
    assert status == 0, err
    assert "--metric exact" in err
    assert "warning" not in err
    result = json.loads(out)

    homespun.export("run", "merged", device="cpu")
    for place, folder in enumerate([run["model"], "merged"]):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        texts = []
        cut_off = 0
        for row in NEW_ROWS:
            inputs = tokenizer.apply_chat_template(
                chat(row["Ask"])["messages"], add_generation_prompt=True, return_tensors="pt"
            )
            ids = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs.input_ids.shape[1] :]
            texts.append(tokenizer.decode(ids, skip_special_tokens=True).strip())
            cut_off += int(ids[-1] != tokenizer.eos_token_id)
        right = [text == row["Reply"] for text, row in zip(texts, NEW_ROWS, strict=True)]
        reported = result["models"][place]
        assert [line["answers"][place]["score"] for line in answers()] == right
        assert (reported["score"], reported["right"], reported["cut_off"]) == (sum(right) / 10, sum(right), cut_off)
        assert reported["low"] <= reported["score"] <= reported["high"]

        ids = torch.tensor([[*tokenizer.encode(Path("general.txt").read_text()), tokenizer.eos_token_id]])
        assert reported["general_loss"] == pytest.approx(model(ids, labels=ids).loss.item(), abs=0.05)

    base, tuned = result["models"]
    assert (base["name"], base["score"], tuned["name"], tuned["score"]) == ("base", 0, "run", 0.8)
    assert tuned["forgetting"] == tuned["general_loss"] - base["general_loss"]
    [difference] = result["differences"]
    assert (difference["better"], difference["worse"], difference["p_value"]) == (8, 0, 2 / 2**8)


def test_the_default_rows_are_those_that_were_validated_on(run, cli):
    base, tuned = homespun.compare("run", **QUICK).models
    losses = column(key="val_loss")
    assert (base.loss, tuned.loss) == pytest.approx((losses[0], losses[-1]), abs=1e-4)
    assert tuned.in_training_data == 0

    status, out, _ = cli("compare", "run", "--device", "cpu", "--max-rows", 2)
    assert status == 0
    assert "2 rows of the held-out data of run" in out
    assert "That could be noise" in out
    assert "Better, from 0 to 1" in out
    assert "base had not finished" in out
    assert len(answers()) == 2


def test_rows_that_were_trained_on_are_found(run, caplog):
    rows = [NEW_ROWS[0], ROWS[0] | {"Ask": " the WEAVER  0?"}, ROWS[1] | {"system": "Be brief."}, NEW_ROWS[1]]
    base, tuned = homespun.compare("run", data=rows, **QUICK).models
    assert (base.in_training_data, tuned.in_training_data) == (0, 2)
    assert "also has 2 of these 4 rows (first at row 2 of data)" in caplog.text
    assert [line["answers"][1]["in_training_data"] for line in answers()] == [False, True, True, False]


def test_a_continued_run_has_the_first_base_and_its_parents_training_data(run):
    homespun.train(continue_from="run", data="new.jsonl", steps=1, name="more", device="cpu")
    result = homespun.compare("more", data=[ROWS[0], NEW_ROWS[0], NEW_ROWS[0] | {"Ask": "Who?"}], **QUICK)
    assert [(model.name, model.in_training_data) for model in result.models] == [("base", 0), ("more", 2)]


def test_a_base_without_a_template_stops_at_the_users_next_turn(asked):
    write_model(template=None)
    tune(data=write_rows("rows.jsonl", [chat("Who?", "Me.")]), steps=1)
    homespun.compare("run", data="rows.jsonl", **QUICK)
    assert [stop for _, stop in asked] == ["\nUser:", ()]


def test_several_runs_have_each_base_once_and_one_model_in_memory(run, monkeypatch):
    write_model("other")
    write_model("small", num_hidden_layers=1)
    small = {"data": "new.jsonl", "columns": COLUMNS, "steps": 1}
    tune("same-base", model="other", **small)
    tune("small-run", model="small", **small)
    tune("second-stage", model="run", **small)
    engines = []
    load_engine = measuring.load_engine

    def load_alone(*arguments):
        assert not any(engine() for engine in engines)
        engine = load_engine(*arguments)
        engines.append(weakref.ref(engine))
        return engine

    monkeypatch.setattr(measuring, "load_engine", load_alone)
    result = homespun.compare("run", "same-base", "small-run", "second-stage", data=ROWS[:1], **QUICK)
    assert [(model.name, model.base, model.in_training_data) for model in result.models] == [
        ("base", None, 0),
        ("small", None, 0),
        ("run", "base", 1),
        ("same-base", "base", 0),
        ("small-run", "small", 0),
        ("second-stage", "run", 1),
    ]
    assert len(engines) == 6
    assert [(each.model, each.baseline) for each in result.differences[4:]] == [
        ("same-base", "run"),
        ("small-run", "run"),
    ]


def test_a_function_scores_rows_that_have_only_a_prompt(run, cli):
    write_rows("asks.jsonl", [{"Ask": row["Ask"], "Points": points} for points, row in enumerate(NEW_ROWS[:3])])
    Path("mine.py").write_text(
        "def points(completions, Points, log_extra, **kwargs):\n"
        "    print('scoring')\n"
        "    log_extra('worth', Points)\n"
        "    return [(text in ('wool', 'flax')) * each if each else None for text, each in zip(completions, Points)]\n"
    )
    command = ["compare", "run", "--data", "asks.jsonl", "--device", "cpu", "--max-tokens", 4, "--json"]
    status, out, err = cli(*command, "--metric", "mine.py:points")
    assert status == 0, err
    result = json.loads(out)
    assert [(model["score"], model["loss"]) for model in result["models"]] == [(0, None), (1.5, None)]
    assert result["rows"] == 2
    assert "None for 1 row (first at asks.jsonl, line 1)" in err
    assert [line["answers"][0]["extra"] for line in answers()] == [{"worth": points} for points in range(3)]

    status, _, err = cli(*command)
    assert status == 2
    assert "prompts but no answers" in err


def test_the_default_length_fits_the_references_and_long_prompts_are_left_out(run, caplog):
    rows = [chat("Who?", "~" * 60), chat("~" * 600, "wool")]
    result = homespun.compare("run", data=rows, device="cpu")
    assert result.max_tokens > 60
    assert result.rows == 1
    assert "row 2 of data: for base, the prompt has" in caplog.text


def test_a_base_is_asked_in_its_own_template_and_thinks_only_if_the_reference_does(asked):
    write_model(
        template=CHATML + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
    )
    rows = write_rows("rows.jsonl", [chat("Who?", "Me.", "Why?", "Wool.") | {"system": "Be brief."}])
    tune(data=rows, chat_template="plain", steps=1)
    homespun.compare("run", data=rows, **QUICK)
    prompts = [prompt for prompt, _ in asked]
    assert prompts[0].endswith("<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n<think></think>")
    assert prompts[1] == "System:\nBe brief.\n\nUser:\nWho?\n\nAssistant:\nMe.<|im_end|>\n\nUser:\nWhy?\n\nAssistant:\n"

    with pytest.raises(InputError, match="too little data to hold any out"):
        homespun.compare("run")


def test_a_run_that_was_asked_to_think_in_training_is_asked_again(asked):
    write_model(template=CHATML + "{% if add_generation_prompt and enable_thinking %}<think>{% endif %}")
    rows = write_rows("rows.jsonl", [{"prompt": "Who?", "reasoning": "Hm.", "completion": "Me."}])
    tune(data=rows, val_data=rows, steps=1)
    homespun.compare("run", **QUICK)
    assert [prompt.endswith("<think>") for prompt, _ in asked] == [True, True]
    assert [answer["answer"] for answer in answers()[0]["answers"]] == ["", ""]  # both were cut off in their thoughts


@pytest.mark.slow
def test_rows_with_images():
    write_vision_model()
    tune(data="data/chats.jsonl", val_data="data/chats.jsonl", steps=1)
    result = homespun.compare("run", **QUICK)
    assert result.models[1].loss == pytest.approx(column(key="val_loss")[-1], abs=1e-4)
    expected = homespun.generate("run", "What is<image>", image="data/c.png", temperature=0, **QUICK)
    assert answers()[2]["answers"][1]["answer"] == expected.strip()
    with pytest.raises(InputError, match="text reads only text"):
        homespun.compare("run", "text", **QUICK)


def test_text_has_only_a_loss(caplog):
    train("first", steps=2)
    with pytest.raises(InputError, match="no base to be compared with"):
        homespun.compare("first")
    tune("second", model="first", data=write_corpus("more.jsonl", seed=1), steps=2)

    result = homespun.compare("second", device="cpu")
    losses = column("second", "val_loss")
    assert [model.loss for model in result.models] == pytest.approx([losses[0], losses[-1]], abs=1e-4)
    assert (result.metric, result.models[1].score, result.answers_path) == (None, None, None)

    result = homespun.compare("second", data="more.jsonl", general_text="corpus.jsonl", device="cpu")
    assert "second was trained on this text" in caplog.text
    assert result.models[0].general_loss == pytest.approx(homespun.eval("first", "corpus.jsonl", device="cpu").loss)
    with pytest.raises(InputError, match="plain text"):
        homespun.compare("second", metric="exact")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "at least one run"),
        (["run", "runs/run"], "named twice"),
        (["run", "--data", "new.jsonl", "--out-path", "new.jsonl"], "never overwrites"),
        (["run", "--out-path", "corpus.jsonl"], "never overwrites"),
        (["run", "--out-path", "corpus.jsonl/answers.jsonl"], "cannot be written"),
        (["run", "--data", "empty.jsonl"], "Nothing in the data can be used"),
        (["run", "--data", "new.jsonl", "--columns", "prompt=Typo"], "columns names `typo`"),
        (["run", "--columns", COLUMNS], "go with --data"),
        (["run", "--max-tokens", 0], "max_tokens must be 1 or more"),
        (["run", "--metric", "json"], "cannot read the reference"),
        (["run", "--general-text", "gone.txt"], "general_text"),
        (["run", "--checkpoint", 7], "no checkpoint '7'"),
    ],
)
def test_bad_input_is_refused_before_a_model_is_loaded(run, cli, monkeypatch, arguments, message):
    write_rows("empty.jsonl", [])
    monkeypatch.delattr(measuring, "load_engine")
    status, _, err = cli("compare", *arguments)
    assert status == 2
    assert message in err


def test_changed_data_is_not_taken_for_the_held_out_rows(caplog):
    write_model()
    tune(data=write_rows("rows.jsonl", ROWS), columns=COLUMNS, steps=1)
    write_rows("rows.jsonl", ROWS[1:])
    with pytest.raises(InputError, match="has changed"):
        homespun.compare("run")
    homespun.compare("run", data=NEW_ROWS[:1], **QUICK)
    assert "not known whether run trained on these rows" in caplog.text
