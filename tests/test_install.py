"""A plain install has one back end and no extras. All that it offers works, and the rest names what to install."""

import json
import subprocess
import sys

import pytest
from chat_support import write_chats, write_model
from support import TINY, flags

EXTRAS = ["transformers", "peft", "trl", "mlx_lm", "lm_eval", "tensorboard", "wandb", "datasets", "accelerate"]
PROGRAM = """
import contextlib, io, json, sys
absent, commands = json.load(sys.stdin)
sys.modules.update(dict.fromkeys(absent))
from homespun.cli.app import execute
results = []
for command in commands:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        results.append([execute(command), errors.getvalue()])
print(json.dumps(results))
"""


@pytest.mark.parametrize(("device", "absent", "other"), [("cpu", "mlx", "mlx"), ("mlx:cpu", "torch", "mps")])
def test_one_back_end_alone(device, absent, other):
    write_model(), write_chats(), write_model("gemma", family="gemma")
    tiny = flags(**TINY | {"device": "cpu"})
    works = [
        ["train", *tiny, "--name", "run"],
        ["train", *flags(model="base", data="chats.jsonl", steps=1, method="qlora", name="tuned", device="cpu")],
        ["generate", "--run", "tuned", "--prompt", "Who?", "--max-tokens", "2"],
        ["eval", "--run", "run", "--data", "corpus.jsonl"],
        *(["export", "--run", "tuned", "--format", kind, "--out-path", kind] for kind in ("hf", "gguf", "adapter")),
        *([command, *tiny] for command in ("plan", "preview")),
        ["doctor", "run"],
        ["doctor"],
    ]
    refused = {
        absent: ["train", *tiny, "--device", other],
        "models": ["train", "--model", "gemma", "--data", "chats.jsonl"],
        "lm-eval": ["eval", "--run", "run", "--tasks", "arc_easy"],
        "wandb": ["train", *tiny, "--track", "wandb"],
    }
    asked = json.dumps([[absent, *EXTRAS], [*works, *refused.values()]])
    done = subprocess.run([sys.executable, "-c", PROGRAM], input=asked, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert f"Device: {device} " in results[0][1]
    assert [errors for status, errors in results[: len(works)] if status] == []
    for extra, (status, errors) in zip(refused, results[len(works) :], strict=True):
        assert status == 2 and f"pip install '.[{extra}]'" in errors
