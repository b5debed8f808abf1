"""Whether real Ollama writes the prompts of training, under each Jinja template of a folder.

Each template becomes the Modelfile of one tiny model. Ollama's prompts for some awkward chats are then compared with
those of training. A prompt that differs is wrong unless the export warned of a difference.
"""

import argparse
import dataclasses
import logging
import sys
import tempfile
from collections import Counter
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import NamedTuple

sys.path += [str(Path(__file__).parent), str(Path(__file__).parents[1] / "tests")]

from ollama_support import running_ollama, write_scripted_model
from templates import byte_tokenizer

import homespun
from homespun.data.chat_template import PLAIN_TEMPLATE, ChatTemplate, UnusableRow
from homespun.data.formats import Chat
from homespun.errors import InputError
from homespun.exporters.ollama import write_modelfile
from homespun.loading.sources import open_model

TEXT = 'It\'s <b>"3 & 4"</b>: {a, b} \\ é 羊🐑\nand more'


def tool(name, properties, required):
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": TEXT, "parameters": parameters}}


# The required parameters are not in alphabetical order, which is the one that Ollama would leave them in.
PROPERTIES = {
    "yarn": {"type": "string", "description": TEXT},
    "skeins": {"type": "integer", "description": "How many."},
    "colours": {"type": "array", "items": {"type": "string"}, "description": "Any of these."},
    "dyed": {"type": "boolean", "description": "Whether it is dyed."},
    "shelf": {"type": "object", "description": "Where it is.", "properties": {"row": {"type": ["integer", "null"]}}},
    "unit": {"type": "string", "description": "A unit.", "enum": ["g", "oz"]},
}
TOOLS = [tool("stock", PROPERTIES, ["yarn", "skeins"]), tool("clock", {}, [])]
ARGUMENTS = {
    "yarn": TEXT,
    "skeins": 3,
    "colours": ["red", "it's", TEXT],
    "dyed": True,
    "shelf": {"a": None, "b": [], "c": -1.5},
}


def message(role, content, **fields):
    return {"role": role, "content": content} | fields


def call(name, arguments, number=1):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(name, number=1):
    return message("tool", '{"left": "3 < 4"}', name=name, tool_call_id=f"call0000{number}")


SYSTEM = message("system", "Be brief.\n")
USER = message("user", f" {TEXT}\n")
AGAIN = message("user", "And\u00a0now?")
ANSWER = message("assistant", "Wool.\n")
REASONED = message("assistant", "Wool.", reasoning_content="Let me see.\n")
CALL = message("assistant", "", tool_calls=[call("stock", {"yarn": "wool", "skeins": 3})])
LATER_CALL = REASONED | {"tool_calls": [call("stock", {"yarn": "silk"}, 2)]}
TWO_CALLS = message("assistant", "", tool_calls=[call("clock", {}), call("stock", {"yarn": "silk"}, 2)])
CHATS = {
    "one turn": Chat([USER]),
    "several turns": Chat([SYSTEM, USER, ANSWER, USER, ANSWER, USER, ANSWER, AGAIN]),
    "reasoning": Chat([USER, REASONED, AGAIN]),
    "tools": Chat([USER], TOOLS),
    "a call": Chat([SYSTEM, USER, CALL, result("stock")], TOOLS),
    "awkward arguments": Chat([USER, CALL | {"tool_calls": [call("stock", ARGUMENTS)]}, result("stock")], TOOLS),
    "two calls": Chat([USER, TWO_CALLS, result("clock"), result("stock", 2), ANSWER, AGAIN], TOOLS),
    "reasoned calls": Chat(
        [USER, REASONED | CALL, result("stock"), REASONED, AGAIN, LATER_CALL, result("stock", 2)], TOOLS
    ),
}


class Outcome(NamedTuple):
    capabilities: list[str]
    warnings: list[str]
    different: dict[str, tuple[str, str]]  # training's prompt and Ollama's, by chat

    @property
    def verdict(self):
        if not self.different:
            return "exact"
        admissions = ("will differ", "cannot be converted")
        return "warned" if any(words in text for text in self.warnings for words in admissions) else "wrong"


def for_ollama(message):
    names = {"reasoning_content": "thinking", "name": "tool_name"}
    return {names.get(key, key): value for key, value in message.items()}


def different_prompts(ollama, name, template, chats, capabilities):
    different = {}
    for title, chat in chats.items():
        if chat.tools and "tools" not in capabilities:
            continue
        renderer = template.replies_for(chat).renderer
        # A request's `think` and the template's `thinking`. Ollama thinks unless it is told not to.
        settings = [(None, None)]
        if renderer.thinking_switch and "thinking" in capabilities:
            settings = [(None, True if renderer.thinks_only_if_asked else None), (False, False)]
        for think, thinking in settings:
            try:
                expected = template.render_prompt(chat, thinking)
            except UnusableRow:
                continue
            prompt = ollama.prompt(name, list(map(for_ollama, chat.messages)), tools=chat.tools, think=think)
            if prompt != expected:
                different[title] = expected, prompt
    return different


def check_template(ollama, model, folder, source):
    """`folder` holds the model's GGUF export. Its file stays the same, so Ollama loads it only once."""
    tokenizer = byte_tokenizer(source)
    handler = BufferingHandler(capacity=100)
    logging.getLogger("homespun").addHandler(handler)
    try:
        write_modelfile(dataclasses.replace(model, read_tokenizer=lambda: tokenizer), folder, "model.gguf", "")
    finally:
        logging.getLogger("homespun").removeHandler(handler)
    ollama.create("prompts", folder)
    capabilities = ollama.post("show", model="prompts")["capabilities"]
    different = different_prompts(ollama, "prompts", ChatTemplate(tokenizer), CHATS, capabilities)
    return Outcome(capabilities, [record.getMessage() for record in handler.buffer], different)


def export_tiny_model(folder):
    write_scripted_model(folder / "base", PLAIN_TEMPLATE, ["Wool."])
    return open_model(str(folder / "base")), homespun.export(folder / "base", folder / "gguf", format="gguf")


def first_difference(expected, prompt):
    start = next((index for index, pair in enumerate(zip(expected, prompt, strict=False)) if len(set(pair)) > 1), -40)
    window = slice(max(start - 30, 0), start + 50) if start >= 0 else slice(start, None)
    return f"{expected[window]!r} became {prompt[window]!r}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pattern", default="*.jinja", help="the files to take")
    parser.add_argument("--warnings", action="store_true", help="also list what each export warns of")
    arguments = parser.parse_args()
    counts = Counter()
    with tempfile.TemporaryDirectory() as home, running_ollama(home) as ollama:
        model, folder = export_tiny_model(Path(home))
        for path in sorted(arguments.folder.glob(arguments.pattern)):
            try:
                outcome = check_template(ollama, model, folder, path.read_text(encoding="utf-8"))
            except InputError:
                continue  # no model can be trained with it
            counts.update([outcome.verdict, *outcome.capabilities])
            print(outcome.verdict, path.stem, *outcome.capabilities[1:], flush=True)
            for title, prompts in outcome.different.items():
                print(f"    {title}: {first_difference(*prompts)}")
            if arguments.warnings:
                print(*(f"    Warning: {text}\n" for text in outcome.warnings), sep="", end="")
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in ("exact", "warned", "wrong")), end="; ")
    print(f"{counts['tools']} with tools, {counts['thinking']} with thinking")


if __name__ == "__main__":
    main()
