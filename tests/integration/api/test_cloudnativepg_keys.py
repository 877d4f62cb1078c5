"""`/pg/status` has every key of CloudNativePG's, with its meaning."""

import json
import subprocess

import pytest

from tests.harness.member import REPLICATION_PASSWORD
from tests.harness.outside import Volume
from tests.harness.tools import postgres_bindir

KEYS = """currentLsn receivedLsn replayLsn systemID isPrimary replayPaused pendingRestart pendingRestartForDecrease
    isWalReceiverActive isPgRewindRunning mightBeUnavailable isArchivingWAL node pod mightBeUnavailableMaskedError
    loadedConfigurationHash lastArchivedWAL lastArchivedWALTime lastFailedWAL lastFailedWALTime currentWAL readyWalFiles
    timeLineID replicationInfo replicationSlotsInfo pgStatBasebackupsInfo executableHash instanceManagerVersion
    instanceArch isInstanceManagerUpgrading sessionID isPodReady"""


@pytest.mark.core
def test_the_configurations_hash_a_running_base_backup_and_the_masked_error(cluster):
    volume = Volume(cluster.root / "settings", file=json.dumps({"parameters": {"work_mem": "5MB", "jit": "off"}}))
    member = cluster.lone(PGPOD_CONFIG=volume["file"], PGPOD_REPLICATION_PASSWORD=REPLICATION_PASSWORD)
    first = member.status()
    assert first.keys() >= set(KEYS.split())
    assert (first["mightBeUnavailableMaskedError"], first["pgStatBasebackupsInfo"]) == ("", [])

    volume.update(file=json.dumps({"parameters": {"work_mem": "6MB", "jit": "off"}}))
    assert member.post("/pg/reload").ok()["result"]["applied"] == ["work_mem"]
    member.wait_for(loadedConfigurationHash=lambda digest: digest not in ("", first["loadedConfigurationHash"]))
    volume.update(file=json.dumps({"parameters": {"jit": "off", "work_mem": "5MB"}}))
    member.post("/pg/reload").ok()
    member.wait_for(loadedConfigurationHash=first["loadedConfigurationHash"])

    source = f"postgresql://pgpod_replication:{REPLICATION_PASSWORD}@127.0.0.1:{member.pgport}"
    slowly = ["--max-rate=32k", "--wal-method=none", "--checkpoint=fast", "--pgdata", cluster.root / "copy"]
    with subprocess.Popen([postgres_bindir() / "pg_basebackup", "--dbname", source, *slowly]) as copying:
        try:
            status = member.wait_for(pgStatBasebackupsInfo=lambda backups: backups and backups[0]["backup_streamed"])
        finally:
            copying.kill()
    (backup,) = status["pgStatBasebackupsInfo"]
    assert (backup["usename"], backup["application_name"]) == ("pgpod_replication", "pg_basebackup")
    assert (backup["phase"], backup["tablespaces_total"]) == ("streaming database files", 1)
    assert backup["backup_total"] > backup["backup_streamed"] and backup["backup_total_pretty"].endswith(" MB")

    member.post("/pg/fence").ok()
    fenced = member.get("/pg/status").ok()
    assert (fenced["mightBeUnavailableMaskedError"], fenced["loadedConfigurationHash"]) == ("PostgreSQL is down", "")
