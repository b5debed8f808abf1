"""Parsing a reply into reasoning, content and tool calls, under published chat templates and users' own."""

import functools
import gc
import json
import random
import runpy
import weakref
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
from chat_support import CHATML
from support import write_rows

from homespun.data.argument_values import typed_value
from homespun.data.chat_template import PLAIN_TEMPLATE, ChatTemplate
from homespun.data.formats import Chat
from homespun.data.prompts import read_prompts
from homespun.data.readers.rows import ReadOptions, RowStats
from homespun.data.reply_parser import Content, Reasoning, ReplyParser, ToolCall, parse_reply
from homespun.data.reply_syntax import reply_syntax
from homespun.data.text_stream import TextStream
from homespun.errors import InputError
from homespun.inference.markers import answer_markers
from homespun.rewards.answers import generated_answer

TRL_TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
BENCHMARK = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/replies.py"))
ANSWERS, TOOLS, SIMPLE, Answer = (BENCHMARK[name] for name in ("ANSWERS", "TOOLS", "SIMPLE", "Answer"))
check_template, written, parsed = (BENCHMARK[name] for name in ("check_template", "written", "parsed"))

QUESTION = {"role": "user", "content": "Go on."}
NOW = ToolCall("now", {})
NOW_JSON = '{"name": "now", "arguments": {}}'
SIMPLE_JSON = json.dumps(SIMPLE.arguments)
LIST_TOOLS = "{{ tools | tojson if tools }}"


def with_calls(call, before="", after="", between=""):
    """ChatML that lists tools, and writes each call `c` like this."""
    loop = f"{{% for c in m.tool_calls %}}{call}{{{{ {between!r} if not loop.last }}}}{{% endfor %}}"
    calls = f"{{% if m.tool_calls %}}{before}{loop}{after}{{% endif %}}"
    return LIST_TOOLS + CHATML.replace("<|im_end|>", calls + "<|im_end|>")


OWN_TEMPLATES = {
    "plain": PLAIN_TEMPLATE,
    "asks-for-tags": "{{ 'Call these within <tool_call> tags: ' if tools }}" + LIST_TOOLS + CHATML,
    "xml-tools": "{{ 'Call these within <tool_call> tags: ' ~ xml_tools if xml_tools }}" + CHATML,
    "ids": with_calls("<|id|>{{ c.id }}<|name|>{{ c.function.name }}<|args|>{{ c.function.arguments | tojson }}"),
    "id-after-name": with_calls("[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments }}"),
    "name-as-key": with_calls('{"{{ c.function.name }}": {{ c.function.arguments }}}', "<use>[", "]</use>", ", "),
    "whole-call": with_calls("{{ c | tojson }}", "Action: ", "<done>", " & "),
    "own-marks": with_calls("<do>{{ c.function | tojson }}</do>").replace(
        "{{ m['content'] }}", "{{ '<mull>' + m.reasoning + '</mull>' if m.reasoning }}{{ m['content'] }}"
    ),
}
FAMILIES = [
    *["qwen3", "qwen3_5_think", "llama3_1", "mistral_medium_3_5", "gemma4", "lfm2_2_5", "lfm2_2_5_v3", "lfm2"],
    *["phi4_mini", "glm4moe", "deepseekv4_1_flash", "gptoss", "muse_spark", "inkling", "olmo3_instruct"],
    *OWN_TEMPLATES,
]


def template_from(source):
    return ChatTemplate(BENCHMARK["byte_tokenizer"](source))


@functools.cache
def template_of(name):
    if name in OWN_TEMPLATES:
        return template_from(OWN_TEMPLATES[name])
    return BENCHMARK["open_template"](TRL_TEMPLATES / f"{name}.jinja")


def parser_for(name, tools=TOOLS):
    return ReplyParser(reply_syntax(template_of(name)), tools)


def parse(name, text, tools=TOOLS):
    return parse_reply(text, reply_syntax(template_of(name)), tools)


def generated_text(name, answer):
    template = template_of(name)
    prompt, reply, _ = written(template, answer)
    return "".join(BENCHMARK["generated"](template, prompt, reply, answer_markers(template)))


@pytest.mark.parametrize("name", FAMILIES)
def test_what_training_teaches_is_parsed_back(name):
    outcomes = check_template(template_of(name))
    one_call_only = {"three-calls"} if name in ("llama3_1", "gptoss") else set()
    no_text_beside_a_call = {"text-and-call", "reasoning-and-call"} if name == "llama3_1" else set()
    for answer, (verdict, reason) in outcomes.items():
        assert verdict == ("unwritable" if answer in one_call_only | no_text_beside_a_call else "right"), reason


@pytest.mark.parametrize("name", [*FAMILIES, "muse_glimmer", "qwen3_coder_v2"])
def test_a_tool_needs_only_its_name(name):
    template = template_of(name)
    syntax = reply_syntax(template)
    chat = Chat([QUESTION], [{"type": "function", "function": {"name": "get_the_time"}}])
    assert ("get_the_time" in template.render_prompt(syntax.adapt(chat))) == syntax.has_tools
    if name == "qwen3":  # it takes the tool as it is, so its prompt stays that of training
        assert syntax.adapt(chat) == chat


@pytest.mark.slow
def test_no_reply_is_parsed_wrongly_under_any_published_template():
    outcomes = BENCHMARK["check_templates"](sorted(TRL_TEMPLATES.glob("*.jinja")))
    assert {case: reason for case, (verdict, reason) in outcomes.items() if verdict == "wrong"} == {}
    assert [case for case, (_, reason) in outcomes.items() if "cannot be read back" in reason] == []
    assert Counter(verdict for (_, answer), (verdict, _) in outcomes.items() if answer == "call")["right"] > 100


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.write_file <|constrain|>json<|message|>"
            + SIMPLE_JSON,
            [Reasoning("Hm."), Content("Wait."), SIMPLE],
        ),
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>", [Reasoning("Hm.")]),
        ("gptoss", "No header. " * 30, [Content("No header. " * 30)]),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "now", "parameters": {}}', [NOW]),
        ("llama3_1", f"{NOW_JSON}; {NOW_JSON}", [NOW, NOW]),
        ("phi4_mini", f"functools[{NOW_JSON}]", [NOW]),
        ("id-after-name", "[TOOL_CALLS]now[ARGS]{}", [NOW]),
        ("qwen3", '<tool_call>{"arguments":"{}","name":"now"}</tool_call>', [NOW]),
        ("qwen3", '<tool_call>{"name": "unlisted"}</tool_call>', [ToolCall("unlisted", {})]),
        ("qwen3", f"A\n<tool_call>{NOW_JSON}</tool_call>\nB\n", [Content("A"), NOW, Content("\nB")]),
        ("qwen3", f"In <tool_call> tags:<tool_call>{NOW_JSON}</tool_call>", [Content("In <tool_call> tags:"), NOW]),
        ("qwen3", f"<think><tool_call>{NOW_JSON}</tool_call>", [Reasoning(f"<tool_call>{NOW_JSON}</tool_call>")]),
        ("qwen3", "<think>\nHm.\n</think>\n\n    return\n", [Reasoning("Hm."), Content("    return\n")]),
        ("qwen3", "\n Write <think>, then </think>. ", [Content("\n Write <think>, then </think>. ")]),
        ("lfm2_2_5", '<|tool_call_start|>[now(a="x\\ny",)]<|tool_call_end|>', [ToolCall("now", {"a": "x\ny"})]),
        (
            "deepseekv3",
            "</think><｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```"  # noqa: RUF001
            "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",  # noqa: RUF001
            [NOW],
        ),
    ],
)
def test_what_models_write_besides(name, text, expected):
    assert parse(name, text) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *[
            ("qwen3", f"<tool_call>\n{call}\n</tool_call>")
            for call in (
                '{"name": "now", "arguments": {}',
                "{'name': 'now', 'arguments': {}}",
                '{"name": "now", "zone": "UTC"}',
                '{"name": "now", "arguments": [1]}',
                '{"name": ["now"], "arguments": {}}',
                '{"name": "now", "arguments": {"a": NaN}}',
                '{"name": "now", "arguments": {"a": 1e999}}',
                '{"name": "now", "arguments": {"a": "\\ud83d"}}',
                '{"name": "now", "arguments": {"a": ' + "[" * 5000 + "]" * 5000 + "}}",
                f"[{NOW_JSON}, 7]",
                "[]",
            )
        ],
        ("qwen3_5_think", "<tool_call>\n<function=now>\n<parameter=a>\n1\n</function>\n</tool_call>"),
        ("lfm2", "<|tool_call_start|>[now(a=open('made', 'w'))]<|tool_call_end|>"),
        ("lfm2", "<|tool_call_start|>[now(), now(7)]<|tool_call_end|>"),
        ("gemma4", "<|tool_call>call:now[1]<tool_call|>"),
        ("gptoss", "<|channel|>commentary to=functions.now<|message|>soon"),
        ("llama3_1", '{"name": "Oslo", "parameters": {}}'),
        ("llama3_1", '{"name": "now"}'),
        ("llama3_1", f"You would write {NOW_JSON}"),
    ],
    ids=lambda value: value[:70],
)
def test_what_is_no_call_stays_as_it_was(name, text):
    assert parse(name, text) == [Content(text)]


def test_without_tools_a_call_is_content():
    text = f"<tool_call>\n{NOW_JSON}\n</tool_call>"
    assert parse("qwen3", "<think>Hm.</think>" + text, tools=None) == [Reasoning("Hm."), Content(text)]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_is_cut_off_loses_nothing(name):
    text = generated_text(name, ANSWERS["call"])
    for end in range(text.index("write_file") + len("write_file"), text.index("Wool") + len("Wool")):
        [part] = parse(name, text[:end])
        assert isinstance(part, Content)
        assert "write_file" in part.text
        assert text[:end].endswith(part.text)
        assert [part] == parse(name, text[:end], tools=None)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_result_does_not_depend_on_how_the_text_is_cut(name):
    generator = random.Random(name)
    texts = [generated_text(name, ANSWERS[answer]) for answer in ("reasoning", "nested", "code")]
    for _ in range(30):
        text = generator.choice(texts) + generator.choice(texts)
        for _ in range(generator.randrange(4)):  # a stretch is left out or repeated
            cut = generator.randrange(len(text) + 1)
            text = text[:cut] + text[max(0, cut + generator.randint(-20, 20)) :]
        cuts = sorted(generator.choices(range(len(text) + 1), k=generator.choice([2, 20, 200])))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert parsed(parser_for(name), pieces) == parsed(parser_for(name), [text])


def test_only_what_may_become_a_marker_is_held_back():
    parser = parser_for("qwen3")
    for piece, expected, is_reasoning in [
        ("<thi", [], False),
        ("nk>\nIs 1 <", [Reasoning("Is 1")], True),
        (" 2?\n</th", [Reasoning(" < 2?")], True),
        ("ink>\n\nYes <tool", [Content("Yes")], False),
        ("s> help.\n", [Content(" <tools> help.")], False),
        (f"<tool_call>\n{NOW_JSON}\n</tool_call", [], False),
        (">", [NOW], False),
    ]:
        assert (parser.add(piece), parser.is_reasoning) == (expected, is_reasoning)
    assert parser.finish() == []
    assert parser_for("qwen3", tools=None).add("A <tool ") == [Content("A <tool ")]
    assert parser_for("llama3_1").add('{"city": "Os') == [Content('{"city": "Os')]


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("qwen3", "", '<tool_call>{"name": "'),
        ("qwen3", '<tool_call>{"name": "', "</tool_call>"),
        ("qwen3", "<tool_call>", " "),
        ("qwen3", "<think>", "\n"),
        ("qwen3_5_think", "<tool_call><function=now><parameter=a>", "</parameter></function>"),
        ("lfm2_2_5", "<|tool_call_start|>[now(a='", "'), x"),
        ("gemma4", "", "<|tool_call>call:now{a:"),
        ("gptoss", "", "<|channel|>x<|end|>"),
    ],
)
def test_the_work_grows_no_faster_than_the_text(monkeypatch, name, start, repeated):
    looks = []
    peek = TextStream.peek
    monkeypatch.setattr(TextStream, "peek", lambda stream: looks.append(None) or peek(stream))

    def work(count):
        parser = parser_for(name)
        looks.clear()
        parsed(parser, [start, *[repeated] * count])
        return len(looks)

    assert work(200) <= 4.2 * work(50)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_opening_is_the_start_of_what_training_teaches(name):
    template = template_of(name)
    syntax = reply_syntax(template)
    prompt, reply, _ = written(template, ANSWERS["call"])
    reply = reply.replace("aB3dE5gH0", "call00000")  # any id will do
    for tool in (None, "write_file"):
        opening = syntax.call_opening(prompt, tool)
        assert ("write_file" in opening) == bool(tool)
        assert len(opening) > 1
        assert reply.startswith(opening)
        pieces = BENCHMARK["generated"](
            template, prompt + opening, reply.removeprefix(opening), answer_markers(template)
        )
        assert parsed(ReplyParser(syntax, TOOLS, opening), pieces) == ANSWERS["call"]


def test_an_opening_closes_the_thought_only_if_the_prompt_left_it_open():
    def opening(name, thinking):
        template = template_of(name)
        return reply_syntax(template).call_opening(template.render_prompt(Chat([QUESTION], TOOLS), thinking), "now")

    assert opening("qwen3_5_think", True) == "\n</think>\n\n<tool_call>\n<function=now>\n"
    assert opening("qwen3_5_think", False) == "<tool_call>\n<function=now>\n"
    assert opening("qwen3", True) == '<think>\n\n</think>\n\n<tool_call>\n{"name": "now", "arguments":'
    assert opening("qwen3", False) == '<tool_call>\n{"name": "now", "arguments":'
    assert opening("qwen3_5_nothink", True) == "\n</think>\n\n<tool_call>\n<function=now>\n"


def test_an_opening_that_cannot_be_written_is_refused():
    with pytest.raises(InputError, match="cannot be a tool's name"):
        reply_syntax(template_of("qwen3")).call_opening("", '"}<|im_end|>')
    name_last = reply_syntax(template_from(with_calls("<do>{{ c.function | tojson(sort_keys=true) }}</do>")))
    assert name_last.call_opening("") == '<do>{"arguments":'
    with pytest.raises(InputError, match="after its arguments"):
        name_last.call_opening("", "now")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (CHATML, "has no place for tools"),
        (LIST_TOOLS + CHATML, "cannot write a tool call"),
        (OWN_TEMPLATES["ids"].removeprefix(LIST_TOOLS), "does not show tools"),
        (
            with_calls("<do>{{ c.function.name }} {{ c.function.arguments.values() | join(' ') }}"),
            "cannot be read back",
        ),
        (with_calls("<do>{{ c.function | tojson | replace('<', '&lt;') }}</do>"), "cannot be read back"),
    ],
    ids=["no-tools", "no-calls", "unlisted", "no-keys", "altered"],
)
def test_tools_are_refused_with_the_reason(source, reason):
    syntax = reply_syntax(template_from(source))
    assert not syntax.has_tools
    with pytest.raises(InputError, match=reason):
        syntax.require_tools()


def test_which_templates_have_reasoning():
    names = ["qwen3", "gptoss", "gemma4", "own-marks", "llama3_1", "plain"]
    assert [reply_syntax(template_of(name)).has_reasoning for name in names] == [True] * 4 + [False] * 2


def test_tools_and_calls_reach_a_template_that_would_leave_them_out():
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": vars(NOW)}]}
    chat = Chat([QUESTION, call, {"role": "tool", "content": "Noon"}], TOOLS[-1:])
    phi, lfm = (template_of(name) for name in ("phi4_mini", "lfm2"))
    prompt = phi.render_prompt(reply_syntax(phi).adapt(chat))
    assert prompt.startswith(f"<|system|><|tool|>{json.dumps([TOOLS[-1]['function']])}<|/tool|><|end|>")
    assert f"<|assistant|><|tool_call|>[{NOW_JSON}]<|/tool_call|><|end|>" in prompt
    assert "assistant\n<|tool_call_start|>[now()]<|tool_call_end|>" in lfm.render_prompt(reply_syntax(lfm).adapt(chat))
    smol = template_of("xml-tools")
    assert smol.render_prompt(reply_syntax(smol).adapt(chat)).startswith(
        f"Call these within <tool_call> tags: {chat.tools}"
    )
    assert reply_syntax(template_of("qwen3")).adapt(chat) == chat


def test_a_marker_is_shown_even_if_every_prompt_spells_it_out():
    template = template_from("Use <|args|>." + OWN_TEMPLATES["ids"])
    shown = {template.spell(token) for token in answer_markers(template)}
    assert shown == {"<|id|>", "<|name|>", "<|args|>"}


def test_the_cache_keeps_no_template_alive():
    template = template_from(PLAIN_TEMPLATE)
    assert reply_syntax(template) is reply_syntax(template)
    reference = weakref.ref(template)
    del template
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "7", "7"),
        ({"type": "integer"}, " 7\n", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': (None, 1)}", {"a": [None, 1]}),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "7", "7"),
        ({"$ref": "#/properties/key"}, "7", 7),
        ({"type": {"odd": []}, "anyOf": 3}, "[7]", [7]),
        *[(None, text, text) for text in ("1, 2", "0x10", "02134", '"quoted"', "{1, 2}", "1e999")],
    ],
)
def test_bare_text_is_typed_by_the_schema(schema, text, expected):
    parameters = {"type": "object", "properties": {"key": schema}, "$defs": {"Code": {"type": "string"}}}
    assert repr(typed_value(text, "key", parameters)) == repr(expected)


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma4", "gptoss", "lfm2_2_5_v3"])
def test_scoring_reads_the_calls_that_the_model_made(name):
    reference = {"name": "find", "arguments": {"city": "New York", "zip": "10001", "days": 2}}
    messages = [QUESTION, {"role": "assistant", "tool_calls": [reference]}]
    path = Path(write_rows("rows.jsonl", [{"messages": messages}]))
    [row] = read_prompts([path], ReadOptions(skip_bad_rows=False, columns={}), RowStats())
    for arguments in ({"days": 2, "zip": "10001", "city": "New York"}, reference["arguments"] | {"city": "NewYork"}):
        text = generated_text(name, Answer("Hm.", calls=(ToolCall("find", arguments),)))
        answer = generated_answer(text, [], row, template_of(name))
        assert (answer.reasoning, answer.calls) == ("Hm.", [{"name": "find", "arguments": arguments}])
