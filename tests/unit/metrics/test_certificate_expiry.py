import subprocess
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.metrics.certificates import expiry_times
from tests.harness.certs import Authority
from tests.harness.seeded import seeded
from tests.harness.tools import program


def by_openssl(path):
    argv = [program("openssl"), "x509", "-noout", "-enddate", "-in", path]
    said = subprocess.check_output(argv, text=True).strip().replace("GMT", "+0000")
    return datetime.strptime(said, "notAfter=%b %d %H:%M:%S %Y %z").timestamp()


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca"))


@pytest.mark.parametrize("days", [1, 36500], ids=["two-digit year", "four-digit year"])
def test_each_certificate_of_a_chain_expires_when_openssl_says(authority, tmp_path, days):
    own = authority.issue("member", days=days)
    chain = tmp_path / "chain.pem"
    chain.write_bytes((own.key.read_bytes() + own.cert.read_bytes() + own.ca.read_bytes()).replace(b"\n", b"\r\n"))
    assert expiry_times(chain) == [by_openssl(own.cert), by_openssl(own.ca)]


@seeded
@given(st.integers(0, 400), st.integers(0, 80), st.text("AB/+=\n", max_size=4))
def test_a_damaged_certificate_gives_a_time_or_nothing(authority, tmp_path, at, lost, noise):
    text = authority.cert.read_text()
    (tmp_path / "damaged.pem").write_text(text[:at] + noise + text[at + lost :])
    assert [type(time) for time in expiry_times(tmp_path / "damaged.pem")] in ([], [float])
