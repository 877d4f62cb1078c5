"""schemathesis draws requests from `/openapi.json`, and holds a real member's replies to it."""

import schemathesis
from hypothesis import given, settings
from schemathesis import GenerationMode
from schemathesis.specs.openapi import checks

from agent.api.routes import ROUTES
from tests.harness.member import TOKEN
from tests.harness.seeded import seeded

CONFORMANCE = [
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]


def test_the_api_keeps_to_its_description(cluster):
    member = cluster.lone(PGPOD_ARCHIVE=str(cluster.root / "archive"))
    schema = schemathesis.openapi.from_url(f"http://{member.address}/openapi.json")
    schema.validate()
    assert set(schema) == {route.path for route in ROUTES}
    seen = set()

    def exercise(operation, mode):
        @settings(seeded, max_examples=6)
        @given(operation.as_strategy(generation_mode=mode))
        def call(case):
            # A made-up address must never be dialled.
            for key in ("primary", "candidate") if isinstance(case.body, dict) else ():
                if isinstance(case.body.get(key), str):
                    case.body[key] = member.address
            response = case.call(headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60)
            case.validate_response(response, checks=CONFORMANCE)
            assert response.status_code < 500 or operation.method != "post", response.text
            if mode is GenerationMode.NEGATIVE and case.meta.phase.data.parameter_location == "body":
                assert response.status_code == 400
            seen.add(response.status_code)

        call()

    # Members' own routes are left out: their bodies hold addresses that would be remembered and dialled.
    for result in schema.exclude(tag="members").get_all_operations():
        exercise(operation := result.ok(), GenerationMode.POSITIVE)
        if operation.method == "post":
            exercise(operation, GenerationMode.NEGATIVE)
    assert seen >= {200, 400, 404, 409, 503}
    assert member.post("/pg/unfence").status == 200
    member.wait_ready()
    assert "traceback" not in member.logs()
