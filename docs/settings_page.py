"""Writes settings.md from the schema."""

from pathlib import Path

from homespun.settings.schema import ACTIONS, GROUPS, PACE, PLACEMENT, Settings

OPENING = """# Settings

<!-- Made from the schema by `make docs`. -->

Each is a YAML key (`seq_len`), a flag (`--seq-len`) and a keyword argument. Defaults come first, then `--config`, then
flags. An empty default is unset, or follows from the model and the data; a run's `config.yaml` shows what it became.
Those marked † may change when a run resumes.
"""


def page():
    lines = [OPENING.rstrip()]
    for name, field in Settings.model_fields.items():
        if name in GROUPS:
            lines += ["", f"## {GROUPS[name]}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
        default = "" if field.default in (None, []) else f"`{str(field.default).lower()}`"
        meaning = field.description.replace("<", "&lt;")
        lines.append(f"| `{name}`{' †' * (name in (*PLACEMENT, *PACE, *ACTIONS))} | {default} | {meaning} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")
