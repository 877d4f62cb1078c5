"""Requests that the API must refuse."""

from tests.harness.member import TOKEN

AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}


# The method, path, body and headers, then the expected status and error code.
BAD_REQUESTS = [
    ("POST", "/pg/fence", None, {}, 401, "unauthorized"),
    ("POST", "/pg/fence", None, {"Authorization": "Bearer wrong"}, 401, "unauthorized"),
    ("POST", "/pg/fence", None, {"Authorization": b"Bearer \xff\xfe"}, 401, "unauthorized"),
    ("POST", "/pg/fence", None, {"Authorization": f"Basic {TOKEN}"}, 401, "unauthorized"),
    ("GET", "/peer/v1/ping", None, {}, 401, "unauthorized"),
    ("GET", "/pg/fence", None, AUTHORIZED, 405, "method_not_allowed"),
    ("GET", "/pg/nothing", None, {}, 404, "not_found"),
    ("GET", "/%ff%00", None, {}, 404, "not_found"),
    ("GET", "/operations/%ff", None, {}, 404, "not_found"),
    ("GET", "/replica?lag=far", None, {}, 400, "invalid_request"),
    ("POST", "/pg/fence?wait=-1", None, AUTHORIZED, 400, "invalid_request"),
    ("POST", "/pg/fence", b"{", AUTHORIZED, 400, "invalid_request"),
    ("POST", "/pg/fence", b"[]", AUTHORIZED, 400, "invalid_request"),
    ("POST", "/pg/fence", b"\xff\xfe", AUTHORIZED, 400, "invalid_request"),
    ("POST", "/pg/fence", b"[" * 60_000, AUTHORIZED, 400, "invalid_request"),
    ("POST", "/pg/fence", b'{"member": "\\ud800"}', AUTHORIZED, 400, "invalid_request"),
    ("POST", "/pg/fence", b'{"memberName": "other"}', AUTHORIZED, 400, "invalid_request"),
    ("POST", "/pg/fence", b'{"expectedTimeLineID": "1"}', AUTHORIZED, 400, "invalid_request"),
    ("POST", "/pg/fence", b"not gzip", AUTHORIZED | {"Content-Encoding": "gzip"}, 400, "invalid_request"),
    ("POST", "/pg/demote", b"{}", AUTHORIZED, 400, "invalid_request"),
    ("POST", "/pg/demote", b'{"primary": "a\' password=b"}', AUTHORIZED, 400, "invalid_request"),
    ("POST", "/pg/promote", b'{"force": "no"}', AUTHORIZED, 400, "invalid_request"),
    ("POST", "/pg/fence", b" " * (64 * 1024 + 1), AUTHORIZED, 413, "too_large"),
    ("POST", "/pg/fence", [b" " * 40_000] * 2, AUTHORIZED, 413, "too_large"),
    ("POST", "/pg/fence", None, AUTHORIZED | {"Content-Length": str(10**12)}, 413, "too_large"),
    ("POST", "/pg/fence", b'{"member": "other"}', AUTHORIZED, 409, "wrong_member"),
    ("POST", "/pg/fence", b'{"expectedTimeLineID": 7}', AUTHORIZED, 409, "timeline_changed"),
]
NOT_HTTP = [
    b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03\r\n\r\n",
    b"GET /healthz HTTP/9.9\r\n\r\n",
    b"GET /" + b"a" * 20_000 + b" HTTP/1.1\r\n\r\n",
    b"GET /healthz HTTP/1.1\r\nX: " + b"a" * 20_000 + b"\r\n\r\n",
    b"POST /pg/fence HTTP/1.1\r\nHost: a\r\nContent-Length: -1\r\n\r\n",
    b"POST /pg/fence HTTP/1.1\r\nAuthorization: Bearer " + TOKEN.encode() + b"\0\r\n\r\n",
]
