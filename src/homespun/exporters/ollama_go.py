"""Writing Go templates. Each line starts with `{{-`, which drops the line break and the indent before it."""

import json

Lines = list[str]


def go_string(text: str) -> str:
    """A Go string on one line. Ollama drops what is not printable from a Modelfile, so that is escaped too."""
    quoted = json.dumps(text, ensure_ascii=False)  # a JSON string is a Go string too
    return "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in quoted)


def block(opening: str, body: Lines) -> Lines:
    return [f"{{{{- {opening} }}}}", *_indented(body), "{{- end }}"]


def choice(branches: dict[str, Lines], otherwise: Lines) -> Lines:
    """The body of the first condition that holds."""
    if not branches:
        return otherwise
    lines: Lines = []
    for condition, body in branches.items():
        keyword = "else if" if lines else "if"
        lines += [f"{{{{- {keyword} {condition} }}}}", *_indented(body)]
    return [*lines, "{{- else }}", *_indented(otherwise), "{{- end }}"]


def set_text(expression: str, strip_start: str, strip_end: str) -> Lines:
    """Sets `$text`, without these characters at its start and its end."""
    lines = [f"{{{{- $text = {expression} }}}}"]
    if strip_start:
        is_stripped = "eq (slice $text 0 1) " + " ".join(map(go_string, strip_start))
        strip = choice({is_stripped: ["{{- $text = slice $text 1 }}"]}, ["{{- break }}"])
        lines += block("range len $text", strip)
    if strip_end:
        is_stripped = "eq (slice $text $end) " + " ".join(map(go_string, strip_end))
        strip = choice({is_stripped: ["{{- $text = slice $text 0 $end }}"]}, ["{{- break }}"])
        # Go's templates cannot subtract, so the last index is the length of a text that is one shorter.
        lines += block("range len $text", ["{{- $end := len (slice $text 1) }}", *strip])
    return lines


def required_first(mapping: str, body: Lines) -> Lines:
    """A loop over `$key` and `$value`. Ollama sorts the keys, and `$required` is all that is left of their order."""
    place = [
        "{{- $place := len $required }}",
        "{{- range $at, $name := $required }}{{ if eq $name $key }}{{ $place = $at }}{{ end }}{{ end }}",
    ]
    one_pass = block(f"range $key, $value := {mapping}", place + block("if eq $place $pass", body))
    # There is one pass for each required key, and one for the rest. Go's templates cannot add, but can pad a string.
    return block('range $pass := len (printf "%*s." (len $required) "")', one_pass)


def _indented(lines: Lines) -> Lines:
    return ["  " + line for line in lines]
