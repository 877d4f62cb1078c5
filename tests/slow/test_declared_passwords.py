"""A declared role's password, on a primary that has taken over and has no replica to confirm its commits."""

import json

from tests.harness.outside import Volume, can_log_in
from tests.harness.waiting import until

PASSWORDS = "first-secret", "second-secret", "third-secret"


def test_a_rotation_is_applied_and_no_statement_reaches_the_log(cluster):
    secret = Volume(cluster.root / "secret", password=PASSWORDS[0])
    declared = {
        "parameters": {"log_statement": "all", "log_transaction_sample_rate": "1"},
        "roles": {"shop": {"password_file": str(secret["password"])}},
        "databases": {"lost": {"owner": "nobody"}},
    }
    volume = Volume(cluster.root / "settings", file=json.dumps(declared))
    a, b = cluster.form(2, PGPOD_CONFIG=volume["file"], PGPOD_SYNCHRONOUS_REPLICAS=1)
    a.post("/cluster/switchover").ok()
    a.kill()
    secret.update(password=PASSWORDS[1])
    until(lambda: can_log_in(b, "shop", PASSWORDS[1]), "the new primary applies a rotated password")

    with b.connect(autocommit=False) as holder:
        holder.execute("lock table pg_authid in share mode")
        secret.update(password=PASSWORDS[2])
        until(lambda: "lock timeout" in str(b.status()["warnings"]), "the statement has failed")
        holder.rollback()
    b.post("/pg/reload").ok()
    assert can_log_in(b, "shop", PASSWORDS[2]) and "lock timeout" not in str(b.status()["warnings"])
    assert not any(text in a.logs() + b.logs() for text in (*PASSWORDS, "SCRAM-SHA-256$", 'alter role \\"shop'))
