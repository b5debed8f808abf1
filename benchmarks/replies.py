"""Whether replies are parsed back into what they were made from, under each Jinja template of some folders.

Each answer is written as training would teach it, turned into tokens and back into text as generation does, and
parsed in pieces. `refused` means that the server would refuse `tools`, and `unwritable` that the template cannot
write this answer at all.
"""

import argparse
import json
import runpy
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from homespun.data.chat_template import ChatTemplate, UnusableRow
from homespun.data.formats import Chat
from homespun.data.reply_parser import Content, Reasoning, ReplyParser, ToolCall
from homespun.data.reply_syntax import reply_syntax
from homespun.errors import InputError
from homespun.inference.detokenizer import Detokenizer
from homespun.inference.markers import answer_markers, opened_reasoning

byte_tokenizer = runpy.run_path(str(Path(__file__).with_name("templates.py")))["byte_tokenizer"]

# What the models' other files have to add to their templates.
UNWRITTEN_TOKENS = {
    "lfm2": "<|tool_call_start|> <|tool_call_end|>",
    "phi4_mini": "<|tool_call|> <|/tool_call|>",
}
NAMED_STOPS = ["<|END_OF_TURN_TOKEN|>"]


def tool(name, **types):
    properties = {key: {"type": kind, "description": "One."} for key, kind in types.items()}
    for schema in properties.values():
        schema |= {"additionalProperties": {}} if schema["type"] == "object" else {}
    parameters = {"type": "object", "properties": properties, "required": list(types)[:1]}
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters}}


TOOLS = [
    tool("write_file", path="string", text="string"),
    tool("get-forecast", zip="string", days="integer", scale="number", hourly="boolean", extra="object", at="array"),
    tool("now"),
]
SIMPLE = ToolCall("write_file", {"path": "a.txt", "text": "Wool"})
CODE = "  def f(x='a', y=\"b\"):\n\treturn {'k': [x, y]}, print('c')  # C:\\new\\1 <b>&amp; 羊毛 🐑\n"
TYPED = {"zip": "02134", "days": 3, "scale": -1.5e-07, "hourly": False}
NESTED = {"zip": "true", "extra": {"a b": [1, None, {"c": 'it\'s "d", }'}], "e": True}, "at": []}


class Answer(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple = ()


ANSWERS = {
    "text": Answer(content='If a < b, [then] {"name": "x"}.\n\n  Done'),
    "reasoning": Answer("Is 1 < 2?\n\n[Yes].", "It is."),
    "call": Answer(calls=(SIMPLE,)),
    "no-arguments": Answer(calls=(ToolCall("now", {}),)),
    "code": Answer(calls=(ToolCall("write_file", {"path": "", "text": CODE}),)),
    "end-tags": Answer(calls=(ToolCall("write_file", {"text": "</parameter>, </arg_value>, </tool_call> ')] }"}),)),
    "json-as-text": Answer(calls=(ToolCall("write_file", {"path": "7", "text": '{"name": "now", "arguments": {}}'}),)),
    "typed": Answer(calls=(ToolCall("get-forecast", TYPED),)),
    "nested": Answer(calls=(ToolCall("get-forecast", NESTED),)),
    "three-calls": Answer(calls=(SIMPLE, ToolCall("now", {}), ToolCall("get-forecast", TYPED))),
    "text-and-call": Answer(content="Let me see.", calls=(SIMPLE,)),
    "reasoning-and-call": Answer("I need a file.", calls=(SIMPLE,)),
}


def open_template(path):
    tokens = [text for name, text in UNWRITTEN_TOKENS.items() if path.stem.lower().startswith(name)]
    tokenizer = byte_tokenizer("".join(f"{{#- {text} -#}}" for text in tokens) + path.read_text(encoding="utf-8"))
    return ChatTemplate(tokenizer, [tokenizer.specials[stop] for stop in NAMED_STOPS if stop in tokenizer.specials])


def written(template, answer):
    """The prompt and the reply that training would teach."""
    syntax = reply_syntax(template)
    message = {"role": "assistant", "content": answer.content}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    if answer.calls:
        message["tool_calls"] = [
            {"id": f"aB3dE5gH{number}", "type": "function", "function": vars(call)}
            for number, call in enumerate(answer.calls)
        ]
    chat = Chat([{"role": "user", "content": "Go on."}, message], TOOLS if syntax.has_tools else None)
    return template.replies_for(chat).exchange(syntax.adapt(chat))


def generated(template, prompt, reply, shown):
    """The pieces of text that come out when a model writes `reply`, whose last token stops it."""
    detokenizer = Detokenizer(template.tokenizer, shown=shown)
    opening = opened_reasoning(template.tokenizer, template.backend.encode(prompt[-200:]).ids)
    return [opening, *map(detokenizer.add, template.backend.encode(reply).ids[:-1]), detokenizer.finish()]


def parsed(parser, pieces):
    parts = [part for piece in pieces for part in parser.add(piece)] + parser.finish()
    reasoning = "".join(part.text for part in parts if isinstance(part, Reasoning))
    content = "".join(part.text for part in parts if isinstance(part, Content))
    return Answer(reasoning, content, tuple(part for part in parts if isinstance(part, ToolCall)))


def as_json(answer):
    """Python's == would take False for 0, and 3.0 for 3."""
    return json.dumps(answer, default=vars, sort_keys=True)


def check_template(template):
    """For each answer, a verdict and its reason."""
    syntax = reply_syntax(template)
    shown = answer_markers(template)
    outcomes = {}
    for name, answer in ANSWERS.items():
        if answer.calls and not syntax.has_tools:
            outcomes[name] = ("refused", syntax.tools_problem)
            continue
        try:
            prompt, reply, _ = written(template, answer)
        except UnusableRow as error:
            outcomes[name] = ("unwritable", str(error))
            continue
        got = parsed(ReplyParser(syntax, TOOLS), generated(template, prompt, reply, shown))
        if syntax.channels and answer.calls and answer.content and got.reasoning == answer.content:
            answer = Answer(answer.content, "", answer.calls)  # gpt-oss's template writes such text as a thought
        is_right = as_json(got._replace(content=got.content.strip())) == as_json(answer)
        outcomes[name] = ("right", "") if is_right else ("wrong", f"{reply!r} gave {got}")
    return outcomes


def check_templates(paths):
    outcomes = {}
    for path in paths:
        try:
            template = open_template(path)
        except InputError:  # training refuses it too
            continue
        outcomes |= {(path.stem, name): outcome for name, outcome in check_template(template).items()}
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    paths = [path for folder in parser.parse_args().folders for path in sorted(folder.glob("*.jinja"))]
    outcomes = check_templates(paths)
    for (template, answer), (verdict, reason) in outcomes.items():
        if verdict == "wrong" or (verdict != "right" and answer == "call"):
            print(verdict, template, answer, reason, sep="\t")
    counts = Counter(verdict for verdict, _ in outcomes.values())
    print(f"{len({template for template, _ in outcomes})} templates, {len(ANSWERS)} answers each:", end=" ")
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in ("right", "wrong", "refused", "unwritable")))


if __name__ == "__main__":
    main()
