"""The Go template that writes a `Layout`'s prompts in Ollama.

The chat template's own text is only ever in Go strings. `$last` is the kind of the field that was written last, and
each of the layout's flags is a variable.
"""

from homespun.data.reasoning import ThoughtMarks
from homespun.exporters.ollama_go import Lines, block, choice, go_string, required_first, set_text
from homespun.exporters.ollama_json import JSON, PYTHON, STYLES, Style
from homespun.exporters.ollama_layout import FLAGS, WHITESPACE, Flags, Layout
from homespun.exporters.ollama_tools import ToolForm, ValueForm

PREAMBLE_KINDS = ("start", "system", "tool")
EXPRESSIONS = {
    "name": "$call.Function.Name",
    "id": "$call.ID",
    "result name": "$message.ToolName",
    "result id": "$message.ToolCallID",
}


def go_template(layout: Layout, marks: ThoughtMarks | None, call_tag: str) -> str:
    """Ollama will look for reasoning between `marks`, and for calls after `call_tag`."""
    lines = [
        *_variables(layout, offers_thinking=marks is not None),
        *_preamble(layout, layout.opening),
        *block("range $index, $message := .Messages", _message(layout)),
        "{{- $current = true }}{{ $calls = false }}",
        *_between(layout, "end"),
        "{{- $prefill }}",
        *_hints(marks, call_tag),
    ]
    for style in STYLES:
        if any(f'template "{style.name}"' in line for line in lines):
            lines += style.go_definition()
    return "\n".join(lines)


def _variables(layout: Layout, offers_thinking: bool) -> Lines:
    # Ollama lists the capability for tools if the template so much as mentions them.
    tools = ".Tools" if layout.tools else "false"
    think = ".Think" if offers_thinking else str(layout.thinks_by_default).lower()
    # A system message for which the template has no place later in a chat joins the first.
    is_system = 'eq $message.Role "system" "developer"'
    if layout.keeps_later_system:
        is_system = f"and (eq $index 0) ({is_system})"
    return [
        f'{{{{- $tools := {tools} }}}}{{{{ $system := "" }}}}{{{{ $think := {think} }}}}',
        '{{- $current := false }}{{ $calls := false }}{{ $last := "start" }}{{ $text := "" }}{{ $prefill := "" }}',
        "{{- $question := 0 }}{{ $lastAnswer := 0 }}{{ $final := 0 }}",
        "{{- range $index, $message := .Messages }}{{ $final = $index }}",
        '  {{- if eq $message.Role "user" }}{{ $question = $index }}',
        '  {{- else if eq $message.Role "assistant" }}{{ $lastAnswer = $index }}',
        f'  {{{{- else if {is_system} }}}}{{{{ $system = print $system (and $system "\\n\\n") $message.Content }}}}',
        "  {{- end }}",
        "{{- end }}",
    ]


def _preamble(layout: Layout, kinds: list[str]) -> Lines:
    lines = []
    for kind in kinds:
        if kind == "system":
            lines += block("if $system", _text_field(layout, "system", "$system"))
        elif layout.tools:
            schema = "{{- $schema := $tool.Function.Parameters }}{{ $required := $schema.Required }}"
            style = layout.tools.definition
            definition = _json_definition(style, layout.tools.is_wrapped) if style else _xml_definition()
            lines += block("range $tool := $tools", [schema, *_field(layout, "tool", ""), *definition])
    return lines


def _message(layout: Layout) -> Lines:
    later_system = []
    if layout.keeps_later_system:
        later_system = block("if $index", _text_field(layout, "later system", "$message.Content", like="system"))
    branches = {
        'eq $message.Role "system" "developer"': later_system,
        # A chat that ends with an answer asks for that to be continued, so no thought is opened before it.
        'and (eq $message.Role "assistant") (eq $index $final) (not $calls)': [
            "{{- $prefill = $message.Content }}{{ $think = false }}"
        ],
        'eq $message.Role "assistant"': _answer(layout),
    }
    if layout.tools:
        branches['eq $message.Role "tool"'] = _result(layout, layout.tools)
    user = _text_field(layout, "user", "$message.Content")
    if layout.before_question:
        user = block("if eq $index $question", _preamble(layout, layout.before_question)) + user
    calls = "$message.ToolCalls" if layout.tools else "false"
    return [f"{{{{- $current = ge $index $question }}}}{{{{ $calls = {calls} }}}}", *choice(branches, user)]


def _answer(layout: Layout) -> Lines:
    lines = []
    conditions = {(True, True): "true", (True, False): "$current", (False, True): "(not $current)"}
    if is_kept := conditions.get((layout.keeps_current_thinking, layout.keeps_earlier_thinking)):
        if layout.keeps_only_last_thinking:
            is_kept += " (eq $index $lastAnswer)"
        lines += _assign(layout, "thinking", "$message.Thinking")
        lines += block(f"if and $text {is_kept}", _field(layout, "thinking", "{{ $text }}"))
    condition = "or $text (not $calls)" if layout.keeps_words_before_calls else "not $calls"
    lines += _assign(layout, "answer", "$message.Content")
    lines += block(f"if {condition}", _field(layout, "answer", "{{ $text }}"))
    if layout.tools:
        lines += block("range $call := $calls", _call(layout, layout.tools))
    return lines


def _json_definition(style: Style, is_wrapped: bool) -> Lines:
    """Ollama's own JSON has `required` before `properties`, and empty values for what the request left out."""
    whole = '(printf `{"type":"function","function":%s}` $json)' if is_wrapped else "$json"
    return [
        *_ordered_json("$schema.Properties"),
        '{{- $json = printf `"type":%s,"properties":%s` (json $schema.Type) $json }}',
        '{{- if $schema.Defs }}{{ $json = printf `"$defs":%s,%s` (json $schema.Defs) $json }}{{ end }}',
        '{{- if ne (json $required) "null" }}{{ $json = printf `%s,"required":%s` $json (json $required) }}{{ end }}',
        '{{- $json = and $schema.Type (printf `,"parameters":{%s}` $json) }}',
        '{{- with $tool.Function.Description }}{{ $json = printf `,"description":%s%s` (json .) $json }}{{ end }}',
        '{{- $json = printf `{"name":%s%s}` (json $tool.Function.Name) $json }}',
        style.go_call(whole),
    ]


def _xml_definition() -> Lines:
    """Qwen3-Coder's."""

    def element(tag: str, action: str) -> str:
        return f'{{{{- "\\n<{tag}>" }}}}{action}</{tag}>'

    def description(owner: str) -> Lines:
        text = set_text(f"{owner}.Description", WHITESPACE, WHITESPACE)
        return block(f"if {owner}.Description", [*text, element("description", "{{ $text }}")])

    types = "{{ if eq (len .) 1 }}{{ index . 0 }}{{ else }}" + PYTHON.go_call("(json .)") + "{{ end }}"
    parameter = ['{{- "\\n<parameter>" }}', element("name", "{{ $key }}")]
    parameter += block("with $value.Type", [element("type", types)]) + description("$value")
    for tag, name in (("anyOf", "AnyOf"), ("items", "Items"), ("enum", "Enum"), ("properties", "Properties")):
        parameter += block(f"with $value.{name}", [element(tag, JSON.go_call("(json .)"))])
    return [
        '{{- "<function>" }}',
        element("name", "{{ $tool.Function.Name }}"),
        *description("$tool.Function"),
        '{{- "\\n<parameters>" }}',
        *required_first("$schema.Properties", [*parameter, '{{- "\\n</parameter>" }}']),
        *block('if ne (json $required) "null"', [element("required", JSON.go_call("(json $required)"))]),
        '{{- "\\n</parameters>\\n</function>" }}',
    ]


def _call(layout: Layout, form: ToolForm) -> Lines:
    lines = [
        "{{- $required := slice $.Messages 0 0 }}",  # there is no other way to write an empty list
        "{{- range $tools }}{{ if eq .Function.Name $call.Function.Name }}",
        "  {{- $required = .Function.Parameters.Required }}",
        "{{- end }}{{ end }}",
    ]
    for kind in form.call:
        if kind != "arguments":
            lines += _field(layout, kind, f"{{{{ {EXPRESSIONS[kind]} }}}}")
        elif isinstance(form.arguments, Style):
            lines += _ordered_json("$call.Function.Arguments")
            lines += _field(layout, kind, form.arguments.go_call("$json"))
        else:
            argument = _field(layout, "key", "{{ $key }}") + _field(layout, "value", "") + _value(form.arguments)
            lines += required_first("$call.Function.Arguments", argument)
    return lines


def _value(form: ValueForm) -> Lines:
    def styled(style: Style) -> Lines:
        return [style.go_call("(json $value)")]

    if isinstance(form.string, Style):
        string = styled(form.string)
    else:
        quote = go_string(form.string)
        string = [f"{{{{- print {quote} $value {quote} }}}}"]
    branches = {'eq $opener "\\""': string, 'eq $opener "["': styled(form.array), 'eq $opener "{"': styled(form.object)}
    return ["{{- $opener := slice (json $value) 0 1 }}", *choice(branches, styled(form.scalar))]


def _result(layout: Layout, form: ToolForm) -> Lines:
    lines = _assign(layout, "result", "$message.Content")
    result = JSON.go_call("(json $text)") if form.quotes_result else "{{ $text }}"
    for kind in form.result:
        lines += _field(layout, kind, result if kind == "result" else f"{{{{ {EXPRESSIONS[kind]} }}}}")
    return lines


def _ordered_json(mapping: str) -> Lines:
    """Sets `$json` to a map's JSON, with the required keys first."""
    add = '{{- $json = printf "%s%s%s:%s" $json (and $json ",") (json $key) (json $value) }}'
    return ['{{- $json := "" }}', *required_first(mapping, [add]), '{{- $json = print "{" $json "}" }}']


def _hints(marks: ThoughtMarks | None, call_tag: str) -> Lines:
    """Ollama finds the tags of reasoning and of calls by reading the template, so this part is never run."""
    hints = []
    if marks:
        thought = marks.start.strip() + "{{ .Thinking }}" + marks.end.strip()
        hints.append("{{- if true }}" + thought + "{{ end }}")
    if call_tag:
        hints.append("{{- if .ToolCalls }}" + call_tag + "{{ end }}")
    return block("if false", block("range .Messages", hints)) if hints else []


def _text_field(layout: Layout, kind: str, expression: str, like: str | None = None) -> Lines:
    return _assign(layout, like or kind, expression) + _field(layout, kind, "{{ $text }}")


def _assign(layout: Layout, kind: str, expression: str) -> Lines:
    """Sets `$text`, stripped as the chat template strips this kind of field."""
    return set_text(expression, *layout.stripped(kind))


def _field(layout: Layout, kind: str, action: str) -> Lines:
    return [*_between(layout, kind), f'{{{{- $last = "{kind}" }}}}{action}']


def _between(layout: Layout, kind: str) -> Lines:
    """Writes the text before a field. After a kind that no probe had there, it writes what is usual in mid-chat."""
    texts = {previous: _by_flags(cases) for previous, cases in layout.between.get(kind, {}).items()}
    if not texts:
        return []
    usual = texts[min(texts, key=lambda previous: previous in PREAMBLE_KINDS)]
    branches = {f'eq $last "{previous}"': lines for previous, lines in texts.items() if lines != usual}
    return choice(branches, usual)


def _by_flags(cases: dict[Flags, str]) -> Lines:
    """A decision tree, which asks first for the flag that leaves the fewest different texts on its two sides."""
    if len(set(cases.values())) == 1:
        return [f"{{{{- {go_string(next(iter(cases.values())))} }}}}"]

    def side(flag: str, is_set: bool) -> dict[Flags, str]:
        return {flags: text for flags, text in cases.items() if (flag in flags) == is_set}

    def texts_left(flag: str) -> int:
        return len(set(side(flag, True).values())) + len(set(side(flag, False).values()))

    flag = min((flag for flag in FLAGS if side(flag, True) and side(flag, False)), key=texts_left)
    return choice({f"${flag}": _by_flags(side(flag, True))}, _by_flags(side(flag, False)))
