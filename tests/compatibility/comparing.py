"""Compares the working tree's JSON, and its JSON schemas, with the release's."""

_CONSTRAINTS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "pattern", "minItems", "maxItems")


def lost_values(released, current, path=""):
    """Where `current` lacks a key of `released`, or has another value. It may have more keys."""
    if isinstance(released, dict) and isinstance(current, dict):
        missing = [f"{path}/{key}" for key in released if key not in current]
        shared = released.keys() & current.keys()
        return missing + [lost for key in shared for lost in lost_values(released[key], current[key], f"{path}/{key}")]
    if isinstance(released, list) and isinstance(current, list) and len(released) == len(current):
        pairs = enumerate(zip(released, current, strict=True))
        return [lost for index, (old, new) in pairs for lost in lost_values(old, new, f"{path}/{index}")]
    return [] if released == current else [path]


def schema_changes(released, current):
    """Each difference that keeps either release from reading what the other writes. Optional new keys are none."""

    def compare(old, new, path):
        old, new = _resolved(old, released), _resolved(new, current)
        for word in ("type", "const", "default", *_CONSTRAINTS):
            if old.get(word) != new.get(word):
                yield f"{path}: {word} was {old.get(word)!r}, and is {new.get(word)!r}"
        for word in ("enum", "required"):
            if changed := set(old.get(word, ())) ^ set(new.get(word, ())):
                yield f"{path}: {word} differs in {sorted(changed)}"
        old_parts, new_parts = _parts(old), _parts(new)
        for name in old_parts:
            if name in new_parts:
                yield from compare(old_parts[name], new_parts[name], f"{path}/{name}")
            else:
                yield f"{path}/{name} is gone"
        for name in new_parts.keys() - old_parts.keys():
            if name not in new.get("properties", ()) or old.get("additionalProperties") is False:
                yield f"{path}/{name} is new, and the release refuses it"

    return list(compare(released, current, ""))


def _resolved(schema, root):
    return root["$defs"][schema["$ref"].rpartition("/")[2]] | schema if "$ref" in schema else schema


def _parts(schema):
    parts = dict(schema.get("properties", {}))
    for word in ("anyOf", "prefixItems"):
        parts |= {f"({word} {index})": part for index, part in enumerate(schema.get(word, ()))}
    for word in ("items", "additionalProperties"):
        if isinstance(schema.get(word), dict):
            parts[f"({word})"] = schema[word]
    return parts
