"""Reduce a tool's schema to what Gemma's template can print. What it would lose goes into the descriptions."""

import json
from typing import Any

from iron_serve.chat.conversation import Json, Tool
from iron_serve.chat.schemas import TYPES, TooExoticError, ToolSchema

_PRINTED = ("type", "description", "properties", "required", "items", "nullable")
_NOISE = ("title", "$schema", "$id", "$comment", "additionalItems")


def declaration(tool: Tool) -> Json:
    schema, description = ToolSchema(tool.parameters), tool.description
    try:
        parameters = _shown(schema, schema.arguments(), ())
        # The template prints no description of the parameters as a whole.
        description = f"{description}\n{parameters.pop('description', '')}".strip()
    except (TooExoticError, RecursionError):
        parameters, description = {}, f"{description}\nSchema: {_compact(tool.parameters)}".strip()
    parameters |= {"type": "object"}
    return {"type": "function", "function": {"name": tool.name, "description": description, "parameters": parameters}}


def _shown(schema: ToolSchema, options: list[Json], above: tuple[int, ...]) -> Json:
    """`above` identifies the schemas that are being shown, so that one which holds itself is shown once."""
    values = [option for option in options if option.get("type") != "null"] or options or [{}]
    if len(values) > 1 and all("enum" in option for option in values):
        values = [{"enum": [value for option in values for value in option["enum"]]} | _described(values)]
    if len(values) > 1:
        choices = [_shown(schema, [_without(option, _described(values))], above) for option in values]
        shown, lost = {"type": choices[0]["type"]} | _described(values), {"anyOf": choices}
    else:
        shown, lost = _one(schema, values[0], above)
    if any(option.get("type") == "null" for option in options):
        shown["nullable"] = True
    if lost:
        shown["description"] = f"{shown.get('description', '')} {_compact(lost)}".strip()
        schema.spend(len(shown["description"]))  # JSON within JSON doubles its escapes at each level
    return shown


def _one(schema: ToolSchema, option: Json, above: tuple[int, ...]) -> tuple[Json, Json]:
    def inner(part: Any) -> Json:
        if id(part) in above:
            return {"type": next(iter(schema.alternatives(part)), {}).get("type", "any"), "properties": {}}
        return _shown(schema, schema.alternatives(part), (*above, id(part)))

    enum = option.get("enum", [])
    kinds = (name for name, kinds in TYPES.items() if enum and all(type(value) in kinds for value in enum))
    shown = {"type": option.get("type") or next(kinds, "any")} | _described([option])
    lost = {key: value for key, value in option.items() if key not in (*_PRINTED, *_NOISE)}
    if isinstance(lost.get("additionalProperties"), dict) and lost["additionalProperties"]:
        lost["additionalProperties"] = inner(lost["additionalProperties"])
    else:
        lost.pop("additionalProperties", None)
    if shown["type"] == "string" and enum:
        shown["enum"] = lost.pop("enum")
    if shown["type"] == "array" and isinstance(option.get("items"), dict) and option["items"]:
        shown["items"] = inner(option["items"])
    if shown["type"] == "object":  # always with properties, or the template takes the other keywords for them
        shown["properties"] = {key: inner(part) for key, part in option.get("properties", {}).items()}
        shown |= {"required": option["required"]} if option.get("required") else {}
    return shown, lost


def _described(options: list[Json]) -> Json:
    """Return the description that the options share, if they do."""
    first, *others = (option.get("description") for option in options)
    return {"description": first} if first and all(other == first for other in others) else {}


def _without(option: Json, keys: Json) -> Json:
    return {key: value for key, value in option.items() if key not in keys}


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
