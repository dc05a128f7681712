"""Seeded JSON Schemas, each with a value that fits it."""

import json
import random

import jsonschema

KEYS = ["a", "ab", "B", "city", "type", "description", "items", "two words", "x-id", "xml:lang", "größe", "f[0]"]
TEXTS = ["", "a", 'say "x}", k:1', "line\n\\n", "{[}]", "🌍 é", " call:f{", "12", "null"]
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}}}
LEAVES = [
    ({"type": "string"}, TEXTS),
    ({"type": "string", "minLength": 2, "maxLength": 5}, ["ab", "é}🌍,x"]),
    ({"type": "string", "maxLength": 3}, ["", "abc"]),
    ({"type": "string", "pattern": "^[a-f]{2}-\\d$"}, ["ab-1"]),
    ({"type": "string", "pattern": "^a{0,2}$"}, ["", "aa"]),
    ({"type": "string", "maxLength": 0}, [""]),
    ({"type": "string", "pattern": "^x|y$", "maxLength": 4}, ["x12", "aby"]),
    ({"type": "string", "enum": ["on", "once", "off now", ""]}, ["on", "once", "off now", ""]),
    ({"type": ["string", "null"]}, [None, "x"]),
    ({"type": "integer"}, [0, -7, 10**12]),
    ({"type": "integer", "minimum": -3, "exclusiveMaximum": 40}, [-3, 39]),
    ({"type": "integer", "minimum": 0, "maximum": 90, "multipleOf": 15}, [0, 45]),
    ({"type": "number"}, [1, -2.5, 1e-07, 1e22]),
    ({"type": "number", "minimum": 0, "maximum": 1}, [0, 0.25, 1.0]),
    ({"type": "boolean"}, [True, False]),
    ({"enum": [1, 12, 2.5, None, "x", [1, "b"]]}, [1, 12, 2.5, None, "x", [1, "b"]]),
    ({"const": {"b": 1, "a": "z"}}, [{"b": 1, "a": "z"}]),
    ({"$ref": "#/$defs/tree"}, [{}, {"kids": [{"kids": []}, {}]}]),
    ({"allOf": [{"type": "integer", "minimum": 2}, {"maximum": 5}]}, [2, 5]),
    ({"type": "object", "additionalProperties": {"type": "boolean"}}, [{}, {"Z z": True, "k": False}]),
    ({"type": "array", "prefixItems": [{"type": "boolean"}, {"const": 3}], "items": False}, [[], [True], [False, 3]]),
    ({}, [None, 1.5, "x", [[], {"k": "v"}]]),
]


def example(seed):
    """Return the schema of an object, and such an object."""
    schema, value = _object(random.Random(seed), 2)
    return schema | {"$defs": {"tree": TREE}}, value


def constrained_request(seed):
    """Return a chat request whose reply must be JSON or calls."""
    body = {"messages": [{"role": "user", "content": "Go."}], "seed": seed}
    body |= {"think": True, "thinking_budget": 5} if seed % 5 == 0 else {}
    if seed % 3 == 0:
        return body | {"response_format": {"type": "json_schema", "json_schema": {"schema": example(seed)[0]}}}
    functions = [{"name": name, "parameters": example(f"{name}{seed}")[0]} for name in ("get", "get_all")]
    choice = "required" if seed % 3 == 1 else {"type": "function", "function": {"name": "get"}}
    return body | {"tools": [{"function": function} for function in functions], "tool_choice": choice}


def misfit(request, choice):
    """Return what is wrong with a finished reply to such a request, if anything."""
    message = choice["message"]
    if "response_format" in request:
        pairs = [(message["content"], request["response_format"]["json_schema"]["schema"])]
    else:
        offered = request["tools"] if request["tool_choice"] == "required" else request["tools"][:1]
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in offered}
        calls = [call["function"] for call in message.get("tool_calls", [])]
        if not calls or message["content"] or choice["finish_reason"] != "tool_calls":
            return f"not only calls: {choice}"
        pairs = [(call["arguments"], schemas.get(call["name"], False)) for call in calls]
    errors = (jsonschema.Draft202012Validator(schema).iter_errors(json.loads(text)) for text, schema in pairs)
    return next((error.message for found in errors for error in found), None)


def _object(chance, depth):
    members = {key: _value(chance, depth) for key in chance.sample(KEYS, chance.randint(1, 3))}
    required = [key for key in members if chance.random() < 0.7]
    value = {key: value for key, (_, value) in members.items() if key in required or chance.random() < 0.5}
    others = chance.choice([False, False, False, {"type": "integer"}])
    value |= {"An extra": 1, "zz": 2} if others and chance.random() < 0.5 else {}
    properties = {key: schema for key, (schema, _) in members.items()}
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": others}, value


def _value(chance, depth):
    kind = chance.randrange(8) if depth else None
    if kind == 0:
        return _object(chance, depth - 1)
    if kind == 1:
        (items, item), least = _value(chance, depth - 1), chance.randint(0, 2)
        return {"type": "array", "items": items, "minItems": least, "maxItems": 3}, [item] * chance.randint(least, 3)
    if kind == 2:
        options = [_value(chance, depth - 1) for _ in range(2)]
        return {"anyOf": [schema for schema, _ in options]}, chance.choice(options)[1]
    schema, values = chance.choice(LEAVES)
    return schema, chance.choice(values)
