import errno
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probes.diagnosis import Diagnosis, Stage, Verdict, judge_error, judge_stranger
from probes.sidecar import injected_sidecar, named_sidecar


@pytest.mark.parametrize(
    ("error", "stage", "verdict"),
    [
        (socket.gaierror(socket.EAI_NONAME, ""), Stage.RESOLVING, Verdict.NO_SUCH_NAME),
        (socket.gaierror(socket.EAI_AGAIN, ""), Stage.RESOLVING, Verdict.NO_DNS),
        (TimeoutError(), Stage.RESOLVING, Verdict.NO_DNS),
        (TimeoutError(), Stage.CONNECTING, Verdict.DROPPED),
        (TimeoutError(), Stage.TALKING, Verdict.SILENT),
        (OSError(errno.ECONNREFUSED, ""), Stage.CONNECTING, Verdict.REFUSED),
        (OSError(errno.EHOSTUNREACH, ""), Stage.CONNECTING, Verdict.NO_ROUTE),
        (OSError(errno.ECONNRESET, ""), Stage.CONNECTING, Verdict.RESET),
        (OSError(errno.EPIPE, ""), Stage.TALKING, Verdict.RESET),
    ],
)
def test_an_error_is_judged_by_how_far_the_call_came(error, stage, verdict):
    assert judge_error(error, stage)[0] is verdict


@pytest.mark.parametrize(
    ("status", "body", "verdict"),
    [
        (403, "RBAC: access denied", Verdict.PROXY_FORBIDDEN),
        (503, "no healthy upstream", Verdict.PROXY_UNAVAILABLE),
        (503, "reset reason: connection timeout", Verdict.DROPPED),
        (200, "<html>", Verdict.WRONG_ANSWER),
    ],
)
def test_a_reply_from_a_stranger_is_judged(status, body, verdict):
    assert judge_stranger(status, body)[0] is verdict


@settings(derandomize=True)
@given(st.sampled_from(Verdict), st.text(max_size=2000))
def test_any_diagnosis_is_one_short_line_whatever_a_stranger_said(verdict, detail):
    words = str(Diagnosis(verdict, "db-1", 8000, detail))
    assert words.isprintable()
    assert "db-1" in words
    assert len(words) < 600


@pytest.mark.parametrize(
    ("annotations", "name"),
    [
        ('a="b"\nsidecar.istio.io/status="{\\"containers\\":[]}"\n', "istio"),
        ('linkerd.io/proxy-version="edge"\r\n', "linkerd"),
        ('sidecar.istio.io/inject="true"\nlinkerd.io/inject="enabled"', None),
        ('ambient.istio.io/redirection="enabled"', None),
        ('last-applied="x\\nsidecar.istio.io/status=1"', None),
        ("", None),
    ],
)
def test_only_an_injectors_own_annotation_promises_a_sidecar(annotations, name):
    assert injected_sidecar(annotations) == (name and named_sidecar(name))


@pytest.mark.parametrize("verdict", [verdict for verdict in Verdict if not verdict.startswith("proxy")])
def test_with_no_mesh_no_advice_speaks_of_one(verdict):
    words = str(Diagnosis(verdict, "db", 8000, may_be_in_mesh=False))
    assert "sidecar" not in words and "mesh" not in words
