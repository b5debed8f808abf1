"""The command line, and the Python functions that it calls."""

import io
import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from chat_support import write_model
from support import QUICK, TINY, flags, metrics, start, train

import homespun
from homespun.cli.app import COMMANDS
from homespun.config_files import read_settings
from homespun.display.terminal import escape_controls

# A bad setting, and a word that its error message must have.
BAD = [
    ({"data": "absent.jsonl"}, "absent.jsonl"),
    ({"val_data": "absent/*.txt"}, "val_data"),
    ({"stpes": 4}, "--steps"),
    ({"lr": "fast"}, "lr"),
    ({"lr": "nan"}, "lr"),
    ({"steps": 0}, "steps"),
    ({"minutes": 1}, "steps and minutes"),
    ({"heads": 5}, "heads 5"),
    ({"kv_heads": 3}, "kv_heads 3"),
    ({"model": "31m"}, "30m"),
    ({"device": "cuda:99"}, "cuda:99"),
    ({"device": "tpu"}, "tpu"),
    ({"name": "../out"}, "name"),
    ({"memory_limit": "8"}, "8GB"),
    ({"rope_factor": 2}, "rope_scaling"),
    ({"tokenizer": "bytes"}, "vocab_size"),
    ({"tokenizer": "./absent"}, "absent"),
    ({"config": "absent.yaml"}, "absent.yaml"),
]


@pytest.mark.parametrize(("change", "named"), BAD, ids=[named for _, named in BAD])
def test_bad_input_gets_one_message_before_any_work(cli, change, named):
    status, out, err = cli("train", *flags(**TINY | change))
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert named in err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("sed: 3", "Did you mean seed"),
        ("lr: 1\nlr: 2", "line 2"),
        ("a: [", "line 1"),
        ("- 1", "setting"),
        ("seed: yes", "seed"),
    ],
)
def test_a_bad_config_file_is_named(text, named):
    Path("run.yaml").write_text(text)
    with pytest.raises(homespun.InputError, match=rf"run\.yaml.*{named}"):
        read_settings({"config": "run.yaml"})


def test_flags_override_the_file_which_overrides_defaults():
    Path("run.yaml").write_text(
        "lr: 1e-4\nseed: 4\nepochs: 2\ncompile: off\nname: 2024\nmemory_limit: 1.5GB\n", "utf-16"
    )
    settings = read_settings({"config": "run.yaml", "seed": "5", "tokens": "2M"})
    from_flags = {"seed": 5, "tokens": 2_000_000}  # tokens replaces the file's epochs
    from_file = {"lr": 1e-4, "compile": "off", "name": "2024", "memory_limit": 1_500_000_000}
    assert settings.given == from_flags | from_file
    assert settings.epochs is None
    assert settings.grad_clip == 1.0


@pytest.mark.parametrize(
    ("device", "normalized"),
    [(" MLX ", "mlx"), ("CUDA:0 , Cpu", "cuda:0,cpu"), (["MLX:CPU", " cuda:0, CPU"], "mlx:cpu,cuda:0,cpu")],
)
def test_devices_are_normalized(device, normalized):
    assert read_settings({"device": device}).device == normalized


def test_the_demo_needs_no_download(cli, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    status, out, err = cli("train", "--steps", 2, "--val-tokens", 256, "--layers", 1, "--vocab-size", 300)
    assert status == 0
    assert "A sample" in out and "loss.png" in out and "homespun generate --run demo" in out
    assert "tokens/s" in err and "\x1b" not in err


def test_json_is_alone_on_standard_output_and_the_name_follows_the_data(cli):
    status, out, _ = cli("train", "--json", *flags(**TINY | {"vocab_size": None}, tokenizer="bytes"))
    assert (status, json.loads(out)["name"]) == (0, "2m-corpus")
    assert yaml.safe_load(Path("runs/2m-corpus/config.yaml").read_text())["vocab_size"] == 257


def test_an_existing_tokenizer(cli):
    Path("bpe.yaml").write_text("data: corpus.jsonl\nvocab_size: 280\nout_path: mine")
    assert cli("tokenizer", "--config", "bpe.yaml")[:2] == (0, "mine\n")
    assert cli("train", *flags(**TINY | {"vocab_size": None}, tokenizer="mine", name="run"))[0] == 0
    assert Path("runs/run/tokenizer/tokenizer.json").read_text() == Path("mine/tokenizer.json").read_text()


@pytest.mark.parametrize(
    ("flag", "advice"),
    [("--colour", "Add --help"), ("--batch", "mean --batch-size?"), ("--epoch=2", "mean --epochs?")],
)
def test_only_a_close_flag_is_suggested(cli, flag, advice):
    status, _, err = cli("train", flag)
    assert status == 2 and advice in err


def test_an_unknown_command_lists_them_all(cli):
    status, _, err = cli("exprot")
    assert status == 2
    assert f"Did you mean export? Available commands: {', '.join(COMMANDS)}." in err


def test_a_traceback_only_with_debug(cli):
    assert "Traceback" not in cli("generate", "--run", "absent")[2]
    assert "Traceback" in cli("generate", "--run", "absent", "--debug")[2]


def test_help_imports_no_framework():
    code = "import sys; from homespun.cli.app import execute; execute(['train', '--help']); print(sorted(sys.modules))"
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--seq-len" in out
    assert not any(f"'{module}'" in out for module in ("torch", "mlx", "transformers", "matplotlib", "numpy"))


@pytest.mark.parametrize("command", ["train", "plan", "preview"])
def test_help_starts_with_examples_and_the_common_settings(cli, command):
    status, out, _ = cli(command, "--help")
    assert status == 0
    landmarks = [f"  homespun {command} --", "Common settings", "--seq-len", "--config", "--json", "--rope-theta"]
    positions = [out.index(landmark) for landmark in landmarks]
    assert positions == sorted(positions)


def test_a_closed_pipe_or_an_old_code_page_cannot_kill_a_run():
    settings = TINY | {"device": QUICK, "steps": 2, "name": "🧶"}
    process = start("train", *flags(**settings), env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    process.stderr.close()
    assert "Trained" in process.stdout.read()
    assert process.wait() == 0


def test_escape_sequences_stay_text():
    assert escape_controls("a\x1b[2J\r\x9b\nb") == "a\\x1b[2J\\x0d\\x9b\nb"


def test_train_prints_only_when_asked_and_reports_each_metrics_row(capsys, monkeypatch):
    # An earlier command in this process may have left its handler on the logger.
    monkeypatch.setattr(logging.getLogger("homespun"), "handlers", [logging.NullHandler()])
    rows = []
    train("quiet", steps=2, on_record=rows.append)
    assert rows == metrics("quiet", "step")
    assert tuple(capsys.readouterr()) == ("", "")

    train("shown", steps=2, progress=True)
    out, err = capsys.readouterr()
    assert out == ""
    assert "step 2/2" in err and "validation loss" in err


def test_a_run_can_resume_at_once_after_on_record_raises():
    def fail(row):
        raise KeyError("a mistake in the caller's function")

    with pytest.raises(KeyError) as raised:
        train(steps=2, on_record=fail)
    # The traceback is still alive here, as it is in a notebook, and must not keep the run folder locked.
    assert train(steps=2).steps == 2
    assert raised.match("mistake")


def test_a_loaded_model_generates_from_one_prompt_or_a_list_and_streams():
    train(steps=2)
    options = {"max_tokens": 5, "seed": 1}
    expected = [homespun.generate("run", prompt, device="cpu", **options) for prompt in ("The", "A spinner")]

    model = homespun.load("run", device="cpu")
    assert not model.chat
    assert model.generate("The", **options) == expected[0]
    assert model.generate(["The", "A spinner"], **options) == expected
    assert model.generate([]) == []
    pieces = list(model.stream("The", **options))
    assert len(pieces) > 1 and "".join(pieces) == expected[0]
    with pytest.raises(homespun.InputError, match="temperature"):
        model.generate("The", temperature=-1)


def test_a_list_of_messages_is_one_prompt():
    write_model()
    model = homespun.load("base", device="cpu")
    assert model.chat
    options = {"max_tokens": 3, "temperature": 0}
    conversation = [{"role": "user", "content": "Who?"}]
    answer = model.generate("Who?", **options)
    assert model.generate(conversation, **options) == answer
    assert model.generate([conversation, "Who?"], **options) == [answer, answer]


def test_what_train_returned_will_do_for_a_run():
    run = train(steps=3, device=QUICK)
    options = {"device": QUICK, "max_tokens": 3, "seed": 0}
    assert homespun.generate(run, "The", **options) == homespun.generate("run", "The", **options)
    assert homespun.doctor(run, run).runs[0].step == 3
    assert homespun.plot(run, out_path="run.svg").exists()
    assert homespun.export(run, "exported", device=QUICK).is_dir()
    assert homespun.plan(model=run, data="corpus.jsonl", device=QUICK).fits


def test_a_prompt_that_is_not_utf_8_is_refused(cli, monkeypatch):
    write_model()
    generate = ["generate", "--run", "base", "--device", QUICK]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\n"), "utf-8"))
    latin = "caf\udce9"
    for arguments in (["--prompt", latin], ["--prompt", latin, "--no-chat"], ["--system", latin], []):
        status, _, err = cli(*generate, *arguments)
        assert status == 2 and "not UTF-8, after 'caf'" in err
