"""Read a tool's JSON Schema as plain alternatives, for the prompt and the grammar alike.

Agents send schemas of every quality, so a keyword with a value of the wrong kind is passed over, not refused.
"""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from iron_serve.chat.conversation import Json
from iron_serve.errors import RequestError

DEEPEST_VALUE = 64
# References and products of unions can describe far more than they spell. Work is counted in characters, and ends at
# this multiple of the schema's size plus this allowance.
MOST_GROWTH, ALLOWANCE = 16, 20_000
TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KINDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("$ref", "description", "pattern"), (str,)),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum", "required", "prefixItems"), (list,)),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), (int,)),
    **dict.fromkeys(BOUNDS, (int, float)),
    "type": (str, list),
    "properties": (dict,),
}
_STRUCTURE = ("$ref", "allOf", "anyOf", "oneOf", "const", "nullable", "type", "$defs", "definitions")
_HOLDERS = ("properties", "items", "allOf", "anyOf", "oneOf", "$defs", "definitions")
_IMPLIED_TYPES = {"properties": "object", "required": "object", "items": "array", "prefixItems": "array"}


class TooExoticError(Exception):
    pass


def values_in(value: Any, what: str, param: str, depth: int = 0) -> Iterator[Any]:
    """Yield a JSON value and all that it holds."""
    if depth > DEEPEST_VALUE:
        raise RequestError(f"{what} nests more than {DEEPEST_VALUE} deep.", param=param)
    yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from values_in(item, what, param, depth + 1)


class ToolSchema:
    def __init__(self, root: Json) -> None:
        self.root = root
        values = values_in(root, "A tool's schema", "tools")
        nodes = [_usable(value) for value in values if isinstance(value, dict)]
        self.keys = {key for node in nodes for key in (*node.get("properties", ()), *node.get("required", ()))}
        self._budget = MOST_GROWTH * len(json.dumps(root)) + ALLOWANCE

    def arguments(self) -> list[Json]:
        """The alternatives of the whole schema, which can only be objects."""
        return self.alternatives({"allOf": [{"type": "object"}, self.root]})

    def alternatives(self, schema: Any, depth: int = 0) -> list[Json]:
        """Return schemas of at most one type, without references or unions at their top. None may fit."""
        self.spend(_weight(schema) if isinstance(schema, dict) else 1)
        if depth > DEEPEST_VALUE:
            raise TooExoticError
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        schema = _usable(schema)
        unions = [[self._target(schema["$ref"])]] if "$ref" in schema else []
        unions += [[part] for part in schema.get("allOf", ())] + [schema[k] for k in ("anyOf", "oneOf") if k in schema]
        options = _by_type(schema)
        for union in unions:
            others = [option for part in union for option in self.alternatives(part, depth + 1)]
            self.spend(len(others) * sum(map(_weight, options)) + len(options) * sum(map(_weight, others)))
            options = [both for one in options for other in others if (both := _both(one, other)) is not None]
        options = [_narrowed(option) for option in options]
        nullable = [{"type": "null"}] if schema.get("nullable") is True else []
        return [option for option in options if option.get("enum") != []] + nullable

    def spend(self, characters: int) -> None:
        self._budget -= characters
        if self._budget < 0:
            raise TooExoticError

    def _target(self, reference: str) -> Any:
        """Nothing is ever fetched: a reference that leads outside the schema, or nowhere, allows anything."""
        document, *path = unquote(reference).split("/")
        node: Any = self.root if document == "#" else None
        for step in path:
            members = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else node
            node = members.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(members, dict) else None
        return node


def _weight(schema: Json) -> int:
    """The size of a schema without those that it holds, which are weighed when they are read."""
    names = list(schema["properties"]) if isinstance(schema.get("properties"), dict) else []
    return len(json.dumps([names, *(value for key, value in schema.items() if key not in _HOLDERS)])) + len(schema)


def _usable(schema: Json) -> Json:
    usable = {key: value for key, value in schema.items() if key not in _KINDS or type(value) in _KINDS[key]}
    if "required" in usable:
        usable["required"] = [key for key in usable["required"] if isinstance(key, str)]
    if isinstance(usable.get("items"), list):  # how older drafts spell a tuple
        usable["prefixItems"], usable["items"] = usable["items"], usable.get("additionalItems", True)
    return usable


def _by_type(schema: Json) -> list[Json]:
    rest = {key: value for key, value in schema.items() if key not in _STRUCTURE}
    if "const" in schema:
        rest["enum"] = [schema["const"]]
    named = [schema["type"]] if isinstance(schema.get("type"), str) else schema.get("type", [])
    spelt = dict.fromkeys(name.lower() for name in named if isinstance(name, str))
    return [rest | {"type": name} for name in spelt if name in TYPES] or [rest]


def _narrowed(option: Json) -> Json:
    if "type" not in option and (implied := next((t for key, t in _IMPLIED_TYPES.items() if key in option), None)):
        option = option | {"type": implied}
    if "enum" in option and "type" in option:
        return option | {"enum": [value for value in option["enum"] if type(value) in TYPES[option["type"]]]}
    return option


def _both(one: Json, other: Json) -> Json | None:
    """Return a schema that holds a value to both, or None if their types clash."""
    both = other | one
    for key in one.keys() & other.keys():
        left, right = one[key], other[key]
        if key == "type" and left != right:
            if {left, right} != {"integer", "number"}:
                return None
            both[key] = "integer"
        elif key == "properties":
            both[key] = left | right | {name: {"allOf": [left[name], right[name]]} for name in left.keys() & right}
        elif key == "items":
            both[key] = {"allOf": [left, right]}
        elif key == "required":
            both[key] = list(dict.fromkeys(left + right))
        elif key == "enum":
            allowed = set(map(repr, right))
            both[key] = [value for value in left if repr(value) in allowed]
        elif key in _KINDS and ("min" in key.lower() or "max" in key.lower()):
            both[key] = max(left, right) if "min" in key.lower() else min(left, right)
    return both
