"""Rendering a chat template in a sandbox, with the helpers that transformers gives it.

Importing transformers for this would also import PyTorch: seconds and 300 MB, in an MLX run too.
"""

import json
from datetime import date
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

# Some templates write today's date. A fixed one keeps a run the same from day to day; this is Llama 3's own default.
TODAY = date(2024, 7, 26)


class _GenerationTag(Extension):
    """`{% generation %}` marks answers for transformers. They are found another way here, so it renders as nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def compile_template(source: str) -> Template:
    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes for HTML

    extensions: list[Any] = ["jinja2.ext.loopcontrols", _GenerationTag]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = to_json
    return environment.from_string(source, {"raise_exception": refuse, "strftime_now": TODAY.strftime})
