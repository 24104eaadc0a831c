"""Turning JSON schemas into grammars that llama.cpp is known to accept."""

import copy
import json
import re
from collections.abc import Iterator
from typing import Any

import llama_cpp
from llama_cpp.llama_grammar import SchemaConverter

from text_cache.local.chat_model import Json, Unsupported

MAX_REPEATS = 1_000  # Each becomes a level of nesting in the grammar.
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\{[^}]*\}|.", re.DOTALL)
_NOT_IN_STRINGS = r"\x00-\x1f\x22\x5c"  # Control characters, quotes and backslashes.
# The converter passes over these without a word.
_IGNORED = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "uniqueItems", "contains"),
    *("not", "if", "patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependentRequired", "dependentSchemas"),
}


class _Converter(SchemaConverter):
    """Mends the places where the package's grammars allow invalid JSON, or JSON outside the schema."""

    def __init__(self) -> None:
        super().__init__(prop_order={}, allow_fetch=False, dotall=False, raw_pattern=False)
        self._rule_of_ref: dict[str, str] = {}

    def visit(self, schema: Json, name: str) -> Any:
        if isinstance(types := schema.get("type"), list):  # The package would drop the other keywords.
            rest = {key: value for key, value in schema.items() if key != "type"}
            schema = rest if "enum" in rest else {"anyOf": [rest | {"type": one} for one in types]}
        return super().visit(schema, name)

    def format_grammar(self) -> str:
        """JSON has no raw line breaks or other control characters in its strings."""
        return str(super().format_grammar()).replace(r'[^"\\]', r'[^"\\\x00-\x1f]')

    def _format_literal(self, literal: str) -> str:
        return json.dumps(json.dumps(json.loads(literal), ensure_ascii=False), ensure_ascii=False)

    def _visit_pattern(self, pattern: str, name: str) -> Any:
        """Group the pattern, or each side of a `|` would get only one of the string's quotes."""
        if not (pattern.startswith("^") and pattern.endswith("$")):
            raise ValueError("a pattern must start with ^ and end with $.")
        parts = map(_pattern_part, _PATTERN_PART.findall(pattern[1:-1]))
        return super()._visit_pattern(f"^({''.join(parts)})$", name)

    def _resolve_ref(self, ref: str) -> str:
        """Number the rules, because two tools' definitions may share a name."""
        if ref not in self._rule_of_ref:
            name = self._rule_of_ref[ref] = f"ref{len(self._rule_of_ref)}-rule"
            self._rules[name] = self.visit(self._refs[ref], f"{name}-body")
        return self._rule_of_ref[ref]


def answer_grammar(schema: Json, vocabulary: Any) -> str:
    return _grammar("response_format", [(None, schema, True)], vocabulary)


def call_grammar(functions: dict[str, Json], vocabulary: Any) -> str:
    """Allow one object with a function's name and its arguments."""
    nothing = {"type": "object", "properties": {}}
    choices = [(name, f.get("parameters") or nothing, bool(f.get("strict"))) for name, f in functions.items()]
    return _grammar("tools", list(choices), vocabulary)


def _grammar(field: str, choices: list[tuple[str | None, Json, bool]], vocabulary: Any) -> str:
    converter = _Converter()
    try:
        schemas = []
        for name, given, is_strict in choices:
            _check(given, is_strict)
            schema = converter.resolve_refs(copy.deepcopy(given), name or "answer")
            call = {
                "properties": {"name": {"const": name}, "arguments": schema},
                "required": ["name", "arguments"],
            }
            schemas.append(call if name else schema)
        converter.visit({"anyOf": schemas}, "")
        grammar = converter.format_grammar()
    except Exception as error:  # The converter reports with assertions and lookups that fail.
        raise Unsupported(field, f"The schema in {field} can't be enforced: {error}") from error
    # `Llama` would follow the null pointer that a refused grammar gives.
    if not (sampler := llama_cpp.llama_sampler_init_grammar(vocabulary, grammar.encode(), b"root")):
        raise Unsupported(field, f"llama.cpp can't make a grammar of the schema in {field}.")
    llama_cpp.llama_sampler_free(sampler)
    return grammar


def _pattern_part(part: str) -> str:
    if part in ("^", "$"):
        raise ValueError("a pattern may have ^ and $ only at its ends.")
    if part.startswith("{") and any(int(count) > MAX_REPEATS for count in re.findall(r"\d+", part)):
        raise ValueError(f"a pattern may repeat {MAX_REPEATS:,} times at most.")
    if part in ("]", "}"):  # The converter would loop for ever.
        return f"\\{part}"
    if part == ".":
        return f"[^{_NOT_IN_STRINGS}]"
    if part.startswith("[^"):
        return f"[^{_NOT_IN_STRINGS}" + re.sub("^-", r"\\x2d", part[2:])
    return part


def _check(schema: Json, is_strict: bool) -> None:
    for part in _parts(schema):
        if is_strict and (ignored := sorted(_IGNORED & part.keys())):
            raise ValueError(f"grammars have no {ignored[0]}.")
        if any(part.get(count, 0) > MAX_REPEATS for count in _COUNTS):
            raise ValueError(f"a length may be {MAX_REPEATS:,} at most.")
        if any(part.get(choices) == [] for choices in ("enum", "anyOf", "oneOf")):
            raise ValueError("a list of choices is empty.")
        if not part.get("$ref", "#/").startswith("#/"):
            raise ValueError("a $ref must start with #/.")


def _parts(schema: object) -> Iterator[Json]:
    """Yield the schema and all that are inside it."""
    if isinstance(schema, list):
        for one in schema:
            yield from _parts(one)
    elif isinstance(schema, dict):
        yield schema
        for key in ("properties", "$defs", "definitions"):
            yield from _parts(list(schema.get(key, {}).values()))
        for key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from _parts(schema.get(key))
