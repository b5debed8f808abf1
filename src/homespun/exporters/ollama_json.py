"""The styles in which chat templates write tools and arguments, each in Python and as a Go template.

Ollama's `json` function writes no spaces and escapes for HTML, so a model would see other tokens than in training.
The Go templates here take that function's text, and write it again in a style.
"""

import json
from typing import Any, NamedTuple

from homespun.exporters.ollama_go import Lines, go_string


class Style(NamedTuple):
    name: str
    comma: str = ", "
    colon: str = ": "
    indent: str = ""
    margin: str = ""  # the indent of the outermost value, which an item of an indented list has

    def write(self, value: Any) -> str:
        if self == PYTHON:
            return repr(value)
        text = json.dumps(value, ensure_ascii=False, indent=self.indent or None, separators=(self.comma, self.colon))
        return text.replace("\n", "\n" + self.margin)

    def go_call(self, compact_json: str) -> str:
        """The action that writes a Go expression's JSON text in this style."""
        return f'{{{{- template "{self.name}" {compact_json} }}}}'

    def go_definition(self) -> Lines:
        if self == PYTHON:
            rules = PYTHON_RULES
        else:
            rules = JSON_RULES.replace("COMMA", go_string(self.comma)).replace("COLON", go_string(self.colon))
        if self.indent:
            rules += INDENT_RULES.replace("INDENT", go_string(self.indent))
        source = REWRITER.replace("NAME", self.name).replace(
            "MARGIN", go_string("\n" + self.margin if self.indent else "")
        )
        return [line for line in source.replace("RULES", rules).splitlines() if line]


JSON = Style("spaced")
PYTHON = Style("python")
STYLES = (
    JSON,
    PYTHON,
    Style("compact", ",", ":"),
    Style("indented by 2", ",", indent="  "),
    Style("indented by 4", ",", indent="    "),
    Style("indented by 2 in a list", ",", indent="  ", margin="  "),
    Style("indented by 4 in a list", ",", indent="    ", margin="    "),
)

# Go's templates have no functions for strings but `slice` and `len`. So this takes a token at a time from the front
# of the text: one byte, an escape, a word, or an empty object or list.
REWRITER = r"""
{{- define "NAME" }}
  {{- $rest := . }}{{ $quote := "" }}{{ $newline := MARGIN }}
  {{- range len . }}
    {{- if not $rest }}{{ break }}{{ end }}
    {{- $token := slice $rest 0 1 }}
    {{- if eq $token "\\" }}{{ $token = slice $rest 0 2 }}
      {{- if eq $token "\\u" }}{{ $token = slice $rest 0 6 }}{{ end }}
    {{- else if $quote }}
    {{- else if eq $token "t" "n" }}{{ $token = slice $rest 0 4 }}
    {{- else if eq $token "f" }}{{ $token = slice $rest 0 5 }}
    {{- else if and (eq $token "{" "[") (eq (slice $rest 1 2) "}" "]") }}{{ $token = slice $rest 0 2 }}
    {{- end }}
    {{- $rest = slice $rest (len $token) }}
    {{- if eq $token "\\u003c" }}<
    {{- else if eq $token "\\u003e" }}>
    {{- else if eq $token "\\u0026" }}&
RULES
    {{- else }}{{ $token }}
    {{- end }}
  {{- end }}
{{- end }}
"""
JSON_RULES = r"""
    {{- else if eq $token "\"" }}{{ $token }}{{ if $quote }}{{ $quote = "" }}{{ else }}{{ $quote = $token }}{{ end }}
    {{- else if $quote }}{{ $token }}
    {{- else if eq $token "," }}{{ COMMA }}{{ $newline }}
    {{- else if eq $token ":" }}{{ COLON }}
"""
INDENT_RULES = r"""
    {{- else if eq $token "{" "[" }}{{ $newline = print $newline INDENT }}{{ $token }}{{ $newline }}
    {{- else if eq $token "}" "]" }}{{ $newline = slice $newline 0 (len (slice $newline (len INDENT))) }}
      {{- $newline }}{{ $token }}
"""
# Python puts a string in single quotes, unless it holds one of those and no double quote.
PYTHON_RULES = r"""
    {{- else if and $quote (eq $token "\"") }}{{ $quote }}{{ $quote = "" }}
    {{- else if eq $token "\"" }}{{ $quote = "'" }}{{ $escaped := false }}
      {{- range $index := len $rest }}{{ $byte := slice (slice $rest $index) 0 1 }}
        {{- if eq $byte "\"" }}{{ if $escaped }}{{ $quote = "'" }}{{ end }}{{ break }}{{ end }}
        {{- if eq $byte "'" }}{{ $quote = "\"" }}{{ end }}
        {{- $escaped = and (not $escaped) (eq $byte "\\") }}
      {{- end }}{{ $quote }}
    {{- else if eq $token $quote }}\'
    {{- else if eq $token "\\\"" }}{{ "\"" }}
    {{- else if $quote }}{{ $token }}
    {{- else if eq $token "," ":" }}{{ $token }}{{ " " }}
    {{- else if eq $token "true" }}True
    {{- else if eq $token "false" }}False
    {{- else if eq $token "null" }}None
"""
