"""Programs written against the first release can still use what `agent.client`, `agent.wire` and `probes` exported.

The golden file lists each module's public names, the members of its classes, and the parameters of its functions.
"""

import dataclasses
import importlib
import inspect

import pytest

from tests.harness.release import golden

EXPORTS = golden("exports.json")


def field_names(owner):
    """A field with no default is not an attribute of its class."""
    if dataclasses.is_dataclass(owner):
        return {field.name for field in dataclasses.fields(owner)}
    return set(getattr(owner, "model_fields", ()))


def is_kept(module, export):
    path, is_function, parameters = export.removesuffix(")").partition("(")
    class_name, _, name = path.rpartition(".")
    owner = getattr(module, class_name, None) if class_name else module
    if not is_function:
        return name in field_names(owner) or hasattr(owner, name)
    if not hasattr(owner, name):
        return False
    released = parameters.split(", ") if parameters else []
    current = list(inspect.signature(getattr(owner, name)).parameters.values())
    kept, added = current[: len(released)], current[len(released) :]
    return [one.name for one in kept] == released and all(one.default is not one.empty for one in added)


@pytest.mark.parametrize("name", EXPORTS)
def test_a_public_module_keeps_its_released_names_and_parameters(name):
    module = importlib.import_module(name)
    assert [export for export in EXPORTS[name] if not is_kept(module, export)] == []


@pytest.mark.parametrize(
    "export", ["Gone", "Gone.status", "Reply.gone", "Client.gone(self)", "Client.close(self, now)", "Client.call(self)"]
)
def test_a_lost_name_or_a_changed_signature_is_noticed(export):
    assert not is_kept(importlib.import_module("agent.client"), export)
