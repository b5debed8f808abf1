"""The value of a tool's argument, as a model writes it: as JSON, as a Python literal, or as bare text."""

import ast
import json
import re
import warnings
from typing import Any

from homespun.data.text_stream import Malformed, Reading, TextStream
from homespun.input_limits import MAX_DEPTH, too_deep

SCALAR_CHARACTER = re.compile(r"[\w.+-]")
KEY_CHARACTER = re.compile(r"[^:=,{}\[\]()\n]")
# Python would also read "1, 2" or "0x10" as something other than text.
NOT_A_STRING = re.compile(r"[\[{].*|[Tt]rue|[Ff]alse|None|null|-?\d+(\.\d+)?([eE][-+]?\d+)?", re.DOTALL)
QUOTES = ('"', "'")

# Datasets also use Python's names for types.
TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "str": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}
MAX_SUBSCHEMAS = 100  # a schema may refer to itself


def read_json(stream: TextStream) -> Reading[Any]:
    start = stream.position
    yield from read_literal(stream)  # which finds the end, but forgives more than JSON does
    try:
        return json.loads(stream.since(start))
    except ValueError:
        raise Malformed("not JSON") from None


def read_literal(stream: TextStream, quote_token: str = "", depth: int = 0) -> Reading[Any]:
    """A value in JSON's or Python's spelling, or in Gemma's, which has bare keys and `quote_token` around strings."""
    if depth > MAX_DEPTH:
        raise Malformed("nested too deeply")
    yield from stream.skip_space()
    if quote_token and (yield from stream.skip_exactly(quote_token)):
        return (yield from stream.take_through(quote_token)).removesuffix(quote_token)
    if (yield from stream.peek()) in QUOTES:
        return (yield from _read_string(stream))

    if (yield from stream.skip("[")):
        items: list[Any] = []
        while (yield from has_next(stream, "]", is_first=not items)):
            items.append((yield from read_literal(stream, quote_token, depth + 1)))
        return items

    if (yield from stream.skip("{")):
        members: dict[str, Any] = {}
        while (yield from has_next(stream, "}", is_first=not members)):
            key = yield from read_key(stream, quote_token)
            yield from stream.expect(":")
            members[key] = yield from read_literal(stream, quote_token, depth + 1)
        return members

    return parse_literal((yield from stream.take_while(SCALAR_CHARACTER)))


def has_next(stream: TextStream, bracket: str, is_first: bool) -> Reading[bool]:
    """Moves past the comma before an item, or past the closing `bracket`."""
    if not is_first and not (yield from stream.is_at(bracket)):
        yield from stream.expect(",")
    return not (yield from stream.skip(bracket))


def read_key(stream: TextStream, quote_token: str = "") -> Reading[str]:
    yield from stream.skip_space()
    if (yield from stream.is_at(*QUOTES, quote_token or '"')):
        return str((yield from read_literal(stream, quote_token)))
    key = yield from stream.take_while(KEY_CHARACTER)
    if not key:
        raise Malformed("no key")
    return key.rstrip()


def _read_string(stream: TextStream) -> Reading[Any]:
    start = stream.position
    quote = yield from stream.take()
    while (character := (yield from stream.take())) != quote:
        if character == "\\":
            yield from stream.take()
        stream.take_arrived(up_to=(quote, "\\"))
    # Some templates escape quotes and backslashes, but not line breaks.
    return parse_literal(stream.since(start).replace("\n", "\\n").replace("\r", "\\r"))


def parse_literal(text: str) -> Any:
    """A whole text, as JSON or else as a Python literal. Nothing in it is run."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # such as of an unknown escape
            return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, OverflowError, MemoryError, RecursionError):
        raise Malformed("not a literal") from None


def as_json_value(value: Any) -> Any:
    """Refuses what could not be sent on, such as NaN, a set, or half of a surrogate pair."""
    try:
        value = json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (ValueError, TypeError, RecursionError):
        raise Malformed("not a JSON value") from None
    if too_deep(value):
        raise Malformed("nested too deeply")
    return value


def typed_value(text: str, key: str, parameters: Any) -> Any:
    """Only the tool's schema can tell whether a bare 7 is a number or a string. Without one, it is a number."""
    types = _allowed_types(properties_of(parameters).get(key), parameters)
    if types == {str} or not NOT_A_STRING.fullmatch(text.strip()):
        return text
    try:
        value = as_json_value(parse_literal(text))
    except Malformed:
        return text
    return text if str in types and type(value) not in types else value


def properties_of(parameters: Any) -> dict[str, Any]:
    """The schema of each argument. Some datasets give these without the object's schema around them."""
    if not isinstance(parameters, dict):
        return {}
    properties = parameters.get("properties", {} if parameters.get("type") == "object" else parameters)
    return properties if isinstance(properties, dict) else {}


def _allowed_types(schema: Any, root: Any) -> set[type]:
    """Empty if the schema does not say."""
    types: set[type] = set()
    schemas = [schema]
    for _ in range(MAX_SUBSCHEMAS):
        if not schemas:
            break
        schema = schemas.pop()
        if not isinstance(schema, dict):
            continue
        for name in _as_list(schema.get("type")):
            types.update(TYPES.get(str(name), ()))
        types.update(map(type, _as_list(schema.get("enum")) + _as_list(schema.get("const"))))
        if schema.get("nullable") is True:
            types.add(type(None))
        for keyword in ("anyOf", "oneOf", "allOf"):
            schemas += _as_list(schema.get(keyword))
        if isinstance(schema.get("$ref"), str):
            schemas.append(_look_up(schema["$ref"], root))
    return types


def _look_up(reference: str, root: Any) -> Any:
    """Only within the tool's own schema, as in pydantic's "#/$defs/Color"."""
    for key in reference.removeprefix("#/").split("/"):
        root = root.get(key) if isinstance(root, dict) else None
    return root


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
