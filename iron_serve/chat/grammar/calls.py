"""Write a Lark grammar for one tool's arguments, in Gemma's syntax."""

import json
import re
from typing import Any

from llguidance import regex_to_lark

from iron_serve.chat.conversation import Json
from iron_serve.chat.markers import PLAIN_KEY
from iron_serve.chat.schemas import BOUNDS, TooExoticError, ToolSchema

# llguidance's lexer is greedy and never backs up, so punctuation is always a lexeme of its own.
# The compiler defines `quote`, which is a control token.
SHARED_RULES = rf"""
any: string | NUMBER | "true" | "false" | "null" | any_object | "[" (any ("," any)*)? "]"
any_object: "{{" (any_member ("," any_member)*)? "}}"
any_member: (KEY | string) ":" any
string: quote TEXT? quote
TEXT: /(?s:.+)/
KEY: /{PLAIN_KEY}/
INTEGER: /-?(0|[1-9][0-9]{{0,99}})/
NUMBER: INTEGER /(\.[0-9]{{1,99}})?([eE](-[0-9]{{1,3}}|\+?[01]?[0-9]{{1,2}}))?/
"""
ANY_ARGUMENTS = "any_object"
_SIMPLE = {"boolean": '("true" | "false")', "null": '"null"', "integer": "INTEGER", "number": "NUMBER"}
_REGEX_ATOM = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


class ArgumentRules:
    """`start` names the first of `rules`. Keywords that a grammar cannot express, such as `not`, are left out."""

    def __init__(self, prefix: str, parameters: Json) -> None:
        self._prefix, self._schema = prefix, ToolSchema(parameters)
        self._names: dict[str, str] = {}
        self.rules: list[str] = []
        closed = not parameters or isinstance(parameters.get("properties"), dict)  # even if it lists none
        self.start = self._define(self._either(self._schema.arguments(), closed))

    def _define(self, body: str, terminal: bool = False) -> str:
        name = f"{self._prefix}_{len(self.rules)}"
        name = name.upper() if terminal else name
        self.rules.append(f"{name}: {body}")
        return name

    def _value(self, schema: Any) -> str:
        """Return a rule's name. It is known before its body is, so that a schema can hold itself."""
        if (key := json.dumps(schema)) not in self._names:
            self._names[key] = name = f"{self._prefix}_value{len(self._names)}"
            self.rules.append(f"{name}: {self._either(self._schema.alternatives(schema))}")
        return self._names[key]

    def _either(self, options: list[Json], closed: bool = False) -> str:
        if not options:
            raise TooExoticError
        return " | ".join(self._option(option, closed) for option in options)

    def _option(self, option: Json, closed: bool) -> str:
        if "enum" in option:
            return " | ".join(map(_constant, option["enum"]))
        match kind := option.get("type"):
            case "object":
                return self._object(option, closed)
            case "array":
                return self._array(option)
            case "string":
                return self._string(option)
            case "integer" | "number" if bounds := {key: option[key] for key in BOUNDS if key in option}:
                number = {"type": kind, **bounds, "x-guidance": {"whitespace_flexible": False}}
                return self._define(f"%json {json.dumps(number)}")
        return _SIMPLE.get(kind or "", "any")

    def _string(self, option: Json) -> str:
        least, most, pattern = option.get("minLength", 0), option.get("maxLength", ""), option.get("pattern")
        limits = [f"/(?s:.){{{least},{most}}}/"] if least or most != "" else []
        limits += [f"/{regex_to_lark(_searching(pattern), 'dw')}/"] if pattern else []
        return f"quote {self._define(' & '.join(limits), terminal=True)} quote" if limits else "string"

    def _array(self, option: Json) -> str:
        least, most = option.get("minItems", 0), option.get("maxItems")
        places = [self._value(place) for place in option.get("prefixItems", [])[:most]]
        rest = ""
        if option.get("items") is not False and (most is None or most > len(places)):
            item = self._value(option.get("items", True))
            places = places or [item]
            if (more := "" if most is None else most - len(places)) != 0:
                rest = f'("," {item}){{{max(least - len(places), 0)},{more}}}'
        for index, place in reversed(list(enumerate(places))):
            comma = '","' if index else ""
            rest = self._define(f"{comma} {place} {rest}") + ("" if index < least else "?")
        return f'"[" {rest} "]"'

    def _object(self, option: Json, closed: bool) -> str:
        """Undeclared keys are allowed only where the schema asks for them, or declares none."""
        required, declared = dict.fromkeys(option.get("required", [])), option.get("properties", {})
        open_ended = "patternProperties" in option or not (declared or closed)
        others = True if "patternProperties" in option else option.get("additionalProperties", open_ended)
        schemas = declared | {key: others or True for key in required if key not in declared}
        members = {
            key: self._define(f"{_key(key)} {self._value(schema)}")
            for key, schema in schemas.items()
            if schema is not False
        }
        extra = None if others is False else self._extra_member(list(schemas), others)
        orders = dict.fromkeys([tuple(sorted(members, key=str.lower)), tuple(members)])  # the first is the template's
        bodies = [
            body for keys in orders for body in self._in_order([(members[k], k in required) for k in keys], extra)
        ]
        return f'"{{" ({" | ".join(bodies)}){"" if required else "?"} "}}"' if bodies else '"{" "}"'

    def _extra_member(self, declared: list[str], schema: Any) -> str:
        taken = f" & ~({' | '.join(map(json.dumps, declared))})" if declared else ""
        bare, quoted = (self._define(f"{kind}{taken}", terminal=True) for kind in ("KEY", "TEXT"))
        return self._define(f'({bare} | quote {quoted} quote) ":" {self._value(schema)}')

    def _in_order(self, members: list[tuple[str, bool]], extra: str | None) -> list[str]:
        """Return a body for each member that can come first. The grammar grows only linearly with optional ones."""
        extras, rest = f'("," {extra})*' if extra else "", ""
        bodies: list[str] = []
        for member, required in reversed(members):
            if required:
                bodies.clear()
            bodies.append(f"{member} {extras} {rest}")
            rest = self._define(f'("," {member} {extras}){"" if required else "?"} {rest}')
        return bodies + ([f"{extra} {extras} {rest}"] if extra else [])


def _key(key: str) -> str:
    return f'{json.dumps(key)} ":"' if key else '":"'


def _constant(value: Any) -> str:
    if isinstance(value, str):
        return f"quote {json.dumps(value) if value else ''} quote"
    if isinstance(value, list):
        return '"[" ' + ' "," '.join(map(_constant, value)) + ' "]"'
    if isinstance(value, dict):
        return '"{" ' + ' "," '.join(f"{_key(k)} {_constant(value[k])}" for k in sorted(value, key=str.lower)) + ' "}"'
    return json.dumps(json.dumps(value, allow_nan=False))


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string, unless anchored. A lexeme must match all of it."""
    branches: list[list[str]] = [[]]
    depth = 0
    for atom in _REGEX_ATOM.findall(pattern):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(atom)
    return "|".join(
        ("" if "^" in atoms else "(?s:.*)")
        + "".join(atom for atom in atoms if atom not in ("^", "$"))
        + ("" if "$" in atoms else "(?s:.*)")
        for atoms in branches
    )
