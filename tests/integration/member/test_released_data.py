"""A running member opens what the first release left, and leaves what that release can open."""

import json
import re
import shutil

from tests.harness.archive import archiving, backups, notes, stored, system_directory, write_and_archive
from tests.harness.release import ARCHIVE_MAJOR, GOLDEN, golden
from tests.harness.tools import postgres_bindir
from tests.harness.waiting import until

NOTES = ["after the moment", "on the first timeline", "on the second timeline"]
# The magic, the length and the format, in the frame that ends each WAL file.
TRAILER_START = slice(-20, -8)


def kinds_of_file(archive):
    paths = (str(path.relative_to(system_directory(archive))) for path in archive.rglob("*") if path.is_file())
    return {re.sub(r"\d{8}T\d{6}Z-[0-9a-f]{6}|[0-9A-F]{8}", "*", path) for path in paths}


def test_the_released_archive_restores_and_a_new_one_has_its_form(cluster):
    source, own = shutil.copytree(GOLDEN / "archive", cluster.root / "source"), cluster.root / "own"
    env = {"PGPOD_RESTORE_FROM": source, "PGPOD_BINDIR": postgres_bindir(ARCHIVE_MAJOR)}
    earlier = cluster.add("earlier", PGPOD_RESTORE_TARGET=golden("archive.json")["moment"], **env).start()
    whole = cluster.add("whole", **env, **archiving(own), PGPOD_TOKEN=None)
    whole.state.mkdir()
    shutil.copy(GOLDEN / "token", whole.state)
    for name in ("operations.json", "passwords.json", "settings.json", "archive.json"):
        (whole.state / name).write_text(json.dumps(golden("state.json")[name][0]))
    whole.start()
    assert notes(earlier.wait_ready()) == NOTES[1:]
    assert notes(whole.wait_ready()) == NOTES
    assert whole.get("/peer/v1/ping", token=(GOLDEN / "token").read_text().strip()).status == 200
    entries = golden("state.json")["operations.json"][0]["entries"]
    assert {entry["operation"]["id"] for entry in entries} <= {found["id"] for found in whole.get("/operations").body}

    until(lambda: backups(whole)["backups"], "the first backup is taken")
    [segment] = write_and_archive(whole, "in the copy")
    assert kinds_of_file(own) >= kinds_of_file(source) - {"wal/***.partial.zst"}
    released_segment = next(source.glob(f"*/wal/{'?' * 24}.zst"))
    assert stored(own, segment).read_bytes()[TRAILER_START] == released_segment.read_bytes()[TRAILER_START]
    released = {name: samples[0] for name, samples in golden("state.json").items() if name != "members.json"}
    released["backup.json"] = json.loads(next(source.rglob("backup.json")).read_text())
    for name, sample in released.items():
        written = json.loads(next(own.rglob(name), whole.state / name).read_text())
        assert written.keys() >= sample.keys() and written["format"] == sample["format"], name


def test_a_released_lease_is_obeyed_and_a_new_one_has_its_form(cluster, namespace):
    samples = golden("kubernetes.json")
    released = next(write["stored"] for write in samples["leases"] if write["stored"]["spec"]["holderIdentity"])
    released_record = json.loads(released["metadata"]["annotations"]["pgpod-state"])
    metadata = {key: released["metadata"][key] for key in ("name", "annotations")}
    namespace.server.request("POST", namespace.lease_path.rpartition("/")[0], released | {"metadata": metadata})
    [member] = cluster.plan_with_lease(namespace, 1)
    member.start().wait_for(reason=lambda reason: released_record["systemId"] in (reason or ""))
    assert "running initdb" not in member.logs()

    member.kill()
    namespace.delete_lease()
    member.start().wait_ready()
    lease = namespace.lease()
    record = json.loads(lease["metadata"]["annotations"]["pgpod-state"])
    assert record.keys() >= released_record.keys() and record["format"] == released_record["format"]
    volume = json.loads((member.state / "intent.json").read_text())["volume"]
    # A released member tells which peer holds the Lease by this very text.
    assert lease["spec"]["holderIdentity"] == record["leader"] == f"{member.name}_{volume}"
    assert lease["spec"].keys() >= released["spec"].keys() and lease["spec"]["leaseDurationSeconds"] == 4
    [pod] = (sample["sent"]["metadata"] for sample in samples["pods"] if "primary" in str(sample))
    until(lambda: namespace.pod(member.name)["metadata"]["labels"].items() >= pod["labels"].items(), "it is labelled")
    assert namespace.pod(member.name)["metadata"]["annotations"].keys() >= pod["annotations"].keys()
