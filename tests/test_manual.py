"""What the README and the manual tell people to type."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from chat_support import write_chats, write_model
from support import posix, write_rows

from homespun.cli.app import COMMANDS, build
from homespun.config_files import read_settings

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
RECIPES = sorted(ROOT.glob("recipes/*.yaml"))
# A tiny model in place of a download, and a moment in place of minutes.
SHORTER = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "base",
    "SmolLM2-135M-Instruct-chats": "base-chats --data chats.jsonl --max-tokens 4 --max-rows 2",
    "--minutes 10": "--minutes 0.005 --layers 1 --seq-len 32",
    "homespun serve": "homespun serve --port 0",
    "minutes=10": "minutes=0.005, layers=1, seq_len=32",
}
# For the recipes that do not train on chats.
RECIPE_ROWS = {
    "preferences": {"prompt": "Who spun it?", "chosen": "Ada", "rejected": "Boris"},
    "rewards": {"prompt": "We ordered 12 rugs. How many?", "answer": 12},
    "teacher": {"prompt": "Where is the rug?"},
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(text):
    lines = text.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.strip().startswith("homespun ")]


def shortened(text):
    for long, short in SHORTER.items():
        text = text.replace(long, short)
    return text


def anchors(page):
    """The link target of each heading, as GitHub makes it."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8").lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_readme_runs(cli, monkeypatch):
    monkeypatch.setattr("homespun.serving.server.Server.wait", lambda server: None)  # it would wait for Ctrl-C
    write_model()
    write_chats()
    readme_commands = commands(shortened("".join(blocks(README, "sh"))))
    assert len(readme_commands) >= 6
    for command in readme_commands:
        status, _, err = cli(*command)
        assert status == 0, err

    [code] = blocks(README, "python")
    variables = {}
    exec(shortened(code), variables)
    assert variables["text"]
    assert Path("my-model/model.safetensors").exists()


def test_every_command_in_the_manual_and_the_help_parses():
    texts = [block for page in PAGES for block in blocks(page, "sh")]
    texts += [example for command_help in COMMANDS.values() for example in command_help.examples]
    app = build()
    for command in commands("\n".join(sorted(set(texts)))):
        app.parse_args(command, exit_on_error=False)


def test_every_link_in_the_manual_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), f"{page}: {target}"
            if anchor:
                assert anchor in anchors(path), f"{page}: {anchor}"


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_trains(recipe, cli):
    shutil.copytree(ROOT / "examples", "examples")  # a recipe may name a file there
    is_fine_tune = recipe.stem in RECIPE_ROWS or "/" in read_settings({"config": recipe}).model
    if is_fine_tune:
        write_model()
        overrides = ["--model", "base", "--data", write_chats(), "--memory-limit", "8GB"]
    else:
        overrides = ["--data", "corpus.jsonl", "--batch-size", 1, "--layers", 1]
    if recipe.stem in RECIPE_ROWS:
        overrides[3] = write_rows("rows.jsonl", [RECIPE_ROWS[recipe.stem]])
    if recipe.stem == "teacher":
        overrides += ["--teacher", "base"]
    status, out, err = cli("train", "--config", recipe, "--steps", 1, "--json", *overrides)
    assert status == 0, err
    assert json.loads(out)["steps"] == 1


def test_the_version(cli):
    assert re.fullmatch(r"\d+\.\d+\.\d+\n", cli("--version")[1])


@posix
@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_completes_commands_and_flags(cli):
    script = cli("--completion", "bash")[1]
    for typed, expected in (("homespun gen", "generate"), ("homespun train --seq-l", "--seq-len")):
        words = f"COMP_WORDS=({typed}); COMP_CWORD={typed.count(' ')}; COMP_LINE='{typed}'; COMP_POINT={len(typed)}"
        program = f"{script}\n{words}; _homespun; echo ${{COMPREPLY[@]}}"
        completions = subprocess.run(["bash"], input=program, capture_output=True, text=True).stdout.split()
        assert completions == [expected]
