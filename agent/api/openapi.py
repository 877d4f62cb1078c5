"""`/openapi.json`, made from the route table and from the models that validate the bodies."""

import re
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode

from agent import __version__
from agent.api.routes import Route
from agent.wire.errors import ErrorReply
from agent.wire.operations import Request

_DESCRIPTION = (
    "One member's agent. GET routes are open and hold no secret. A changing call starts an operation, which goes on "
    "if the caller hangs up. Replies may gain keys in later releases."
)
_STATUS_DESCRIPTIONS = {
    202: "The operation still runs; poll the URL in Location.",
    409: "Refused; nothing was changed.",
    413: "The body is over 64 KiB.",
    500: "The operation failed, or the member that the call was passed on to did not reply.",
    503: "Not now; the body says why.",
}
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "A repeated key returns the same operation, from any member and across restarts.",
    "schema": {"type": "string", "maxLength": 256},
}
ContentOf = Callable[[Any, JsonSchemaMode], dict[str, Any]]


class _WithoutFieldTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def document(routes: Sequence[Route]) -> dict[str, Any]:
    wanted: list[tuple[Any, JsonSchemaMode]] = [(route.request, "validation") for route in routes]
    wanted += [(reply, "serialization") for route in routes for reply in _replies(route).values()]
    schemas, shared = TypeAdapter.json_schemas(
        [(kind, mode, TypeAdapter(kind)) for kind, mode in dict.fromkeys(wanted) if kind],
        ref_template="#/components/schemas/{model}",
        schema_generator=_WithoutFieldTitles,
    )

    def content_of(kind: Any, mode: JsonSchemaMode) -> dict[str, Any]:
        return {"application/json": {"schema": schemas[kind, mode] if kind else {"type": "object"}}}

    return {
        "openapi": "3.1.0",
        "info": {"title": "pgpod", "version": __version__, "description": _DESCRIPTION},
        "tags": [
            {"name": "read", "description": "Open to all."},
            {"name": "change", "description": "Each starts an operation."},
            {"name": "members", "description": "What members ask of each other. Not for other callers."},
        ],
        "paths": {route.path: _path(route, content_of) for route in routes},
        "components": {"schemas": shared["$defs"], "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _replies(route: Route) -> Mapping[int, Any]:
    refusals = (400, 401, 408, 409, 413) if route.request else (401, 409) if route.needs_token else ()
    return dict(sorted((dict.fromkeys(refusals, ErrorReply) | dict(route.replies)).items()))


def _path(route: Route, content_of: ContentOf) -> dict[str, Any]:
    operations: dict[str, dict[str, Any]] = {}
    for method in map(str.lower, (route.method, *route.also)):
        operations[method] = operation = {
            "operationId": method + "".join(word.title() for word in re.findall(r"\w+", route.path)),
            "summary": route.summary,
            "tags": ["members" if route.is_between_members else "change" if route.needs_token else "read"],
            "security": [{"token": []}] if route.needs_token else [],
            "parameters": _parameters(route),
            "responses": {
                str(status): _response(route, status, None if method == "head" else content_of(reply, "serialization"))
                for status, reply in _replies(route).items()
            },
        }
        if route.request:
            is_required = any(field.is_required() for field in route.request.model_fields.values())
            operation["requestBody"] = {"required": is_required, "content": content_of(route.request, "validation")}
    return operations


def _parameters(route: Route) -> list[dict[str, Any]]:
    text = {"schema": {"type": "string"}}
    starts_an_operation = route.request and issubclass(route.request, Request)
    return [
        *({"name": name, "in": "path", "required": True, **text} for name in re.findall(r"{(\w+)}", route.path)),
        *({"name": name, "in": "query", "description": meaning, **text} for name, meaning in route.query.items()),
        *([_IDEMPOTENCY_KEY] if starts_an_operation else []),
    ]


def _response(route: Route, status: int, content: dict[str, Any] | None) -> dict[str, Any]:
    response: dict[str, Any] = {"description": _STATUS_DESCRIPTIONS.get(status, HTTPStatus(status).phrase)}
    if content:
        response["content"] = {"text/plain": {"schema": {"type": "string"}}} if route.path == "/metrics" else content
    if status == HTTPStatus.ACCEPTED:
        response["headers"] = {"Location": {"required": True, "schema": {"type": "string"}}}
    return response
