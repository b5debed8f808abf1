"""A program written against a release keeps working: no released name may go.

fixtures/released-surface.json lists the names of every release. At a release, add the new ones with
`RECORD_SURFACE=1 pytest tests/test_public_surface.py`, which never removes any.
"""

import dataclasses
import inspect
import json
import os
import re
from pathlib import Path

import pytest
import yaml
from chat_support import tune, write_chats, write_model
from support import TINY, flags, interrupt, train, write_rows

import homespun
import homespun.ops
from homespun.cli.app import COMMANDS, build

RELEASED = Path(__file__).with_name("fixtures") / "released-surface.json"


def assert_still_there(found):
    """`found` maps each part of the surface to the names that it has today."""
    released = json.loads(RELEASED.read_text()) if RELEASED.exists() else {}
    if os.environ.get("RECORD_SURFACE"):
        released |= {part: sorted({*names, *released.get(part, ())}) for part, names in found.items()}
        RELEASED.write_text(json.dumps(released, indent=0, sort_keys=True) + "\n")
    gone = {part: sorted(set(released.get(part, ())) - set(names)) for part, names in found.items()}
    assert {part: names for part, names in gone.items() if names} == {}


def paths(value, prefix=""):
    """The dotted path of every key of a JSON value, or of every field of a result."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, list | tuple):
        return {path for each in value for path in paths(each, prefix)}
    if not isinstance(value, dict):
        return set()
    return {path for key, each in value.items() for path in (f"{prefix}{key}", *paths(each, f"{prefix}{key}."))}


def test_commands_and_flags():
    app = build()
    found = {"commands": list(COMMANDS)}
    for command in COMMANDS:
        _, apps, _ = app.parse_commands([command])
        arguments = apps[-1].assemble_argument_collection()
        found[f"flags of {command}"] = [name for argument in arguments for name in argument.names]
    assert_still_there(found)


def test_python_names_and_arguments():
    found = {"homespun": homespun.__all__}
    found["homespun.ops"] = [
        name for name in ("where", "minimum", "maximum", "abs", "exp", "log", "tanh") if hasattr(homespun.ops, name)
    ]
    for name in homespun.__all__:
        function = getattr(homespun, name)
        if inspect.isfunction(function):
            found[f"arguments of {name}"] = [
                f"{each.name} at {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else each.name
                for place, each in enumerate(inspect.signature(function).parameters.values())
            ]
    assert_still_there(found)


@pytest.mark.pictures
def test_result_fields_and_json_keys(cli, monkeypatch):
    monkeypatch.setattr("homespun.serving.server.Server.wait", lambda server: None)  # it would wait for Ctrl-C
    train()
    train("other", steps=3)
    write_rows("questions.jsonl", [{"question": "Who?", "choices": ["wool", "flax"], "answer": 0}])
    sweep = TINY | {"lr_sweep": "1e-4,1e-2,10"}
    results = {
        "train": train(),
        "plan": homespun.plan(model="124m", hardware="2xa100"),
        "preview": homespun.preview(**TINY),
        "find_lr": homespun.find_lr(**sweep),
        "eval": homespun.eval("run", "corpus.jsonl"),
        "eval on questions": homespun.eval("run", "questions.jsonl"),
        "doctor": homespun.doctor("run"),
        "doctor on two runs": homespun.doctor("run", "other"),
    }
    commands = {
        "train": ["train", *flags(**TINY, name="run")],
        "plan": ["plan", "--model", "124m", "--hardware", "2xa100"],
        "preview": ["preview", *flags(**TINY)],
        "find-lr": ["find-lr", *flags(**sweep)],
        "eval": ["eval", "--run", "run", "--data", "corpus.jsonl"],
        "eval on questions": ["eval", "--run", "run", "--data", "questions.jsonl"],
        "generate": ["generate", "--run", "run", "--prompt", "The", "--max-tokens", 2],
        "serve": ["serve", "--port", 0],
        "plot": ["plot", "run"],
        "export": ["export", "--run", "run", "--out-path", "exported"],
        "tokenizer": ["tokenizer", "--data", "corpus.jsonl", "--vocab-size", 280],
        "doctor": ["doctor", "run"],
        "doctor on two runs": ["doctor", "run", "other"],
        "doctor on the machine": ["doctor"],
    }
    found = {f"fields of {name}": paths(result) for name, result in results.items()}
    with homespun.serve(port=0) as server:
        found["fields of serve"] = [name for name in dir(server) if not name.startswith("_")]
    for name, command in commands.items():
        status, out, err = cli(*command, "--json")
        assert status == 0, err
        found[f"JSON of {name}"] = paths(json.loads(out))
    # Which findings, readings and differences there are depends on the machine and the moment.
    varies = re.compile(r"(findings|readings|differences|factors|causes|machine|lost|split)\.")
    assert_still_there({part: [name for name in names if not varies.search(name)] for part, names in found.items()})


def test_settings_and_stored_keys():
    write_model()
    write_chats()
    interrupt(2, tune, method="qlora", eval_every=1)
    folder = Path("runs/run")
    manifest = json.loads((folder / "run.json").read_text())
    rows = {name: (folder / name).read_text().splitlines() for name in ("metrics.jsonl", "health.jsonl")}
    events = [event for event in map(json.loads, rows["health.jsonl"]) if event["kind"] != "readings"]
    assert_still_there(
        {
            "settings": list(yaml.safe_load((folder / "config.yaml").read_text())) + list(manifest["settings"]),
            "run.json": [path for path in paths(manifest) if not path.startswith(("settings.", "config."))],
            "state.json": paths(json.loads((folder / "checkpoints/step-0000002/state.json").read_text())),
            "metrics.jsonl": paths(list(map(json.loads, rows["metrics.jsonl"]))),
            "health.jsonl": [path for path in paths(events) if not path.startswith(("settings.", "findings."))],
        }
    )
