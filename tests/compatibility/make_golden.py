"""Makes the golden files by running the release itself. They never change, so this is run only to add to them:

.venv/bin/python -m tests.compatibility.make_golden
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import closing, contextmanager
from pathlib import Path

from tests.compatibility.exports import public_exports
from tests.harness import release
from tests.harness.archive import SMALL_SEGMENTS, archiving, backups, now, until_archive, write_and_archive
from tests.harness.cluster import Cluster
from tests.harness.kube import ApiServer, Namespace
from tests.harness.relay import Network
from tests.harness.tools import postgres_bindir
from tests.harness.waiting import until

TAP = [sys.executable, str(Path(__file__).with_name("tap.py"))]
SETTINGS = "parameters: {work_mem: 8MB}\npg_hba: ['host all nobody all reject']\n"
# Two thirds of a new cluster's size are its templates.
SHRINK = "update pg_database set datistemplate = false;\ndrop database template0;\ndrop database template1;\n"
ENUMERATED = ("role", "phase", "holding", "reinit", "state", "kind", "code", "method")


class Recording:
    def __init__(self, scratch):
        self.source = release.extract(scratch / "release")
        self._file = scratch / "notes"
        self._file.touch()
        self.env = {
            "PYTHONPATH": self.source,
            "TAP_FILE": self._file,
            "PGPOD_BINDIR": postgres_bindir(release.ARCHIVE_MAJOR),
        }

    def notes(self, kind):
        every = map(json.loads, self._file.read_text().split("\n")[:-1])
        return [note for note in every if note.pop("kind") == kind]

    def wait_for_call(self, route):
        path = f"/peer/v1/{route}"
        until(lambda: any((n["path"], n["status"]) == (path, 200) for n in self.notes("peer")), f"{path} is called")

    @contextmanager
    def refusing(self, route):
        marker = Path(f"{self._file}.refuse-{route}")
        marker.touch()
        yield
        marker.unlink()


def tapped(members):
    for member in members:
        member.program = TAP
    return members


def run_with_lease(recording, scratch):
    (scratch / "api").mkdir()
    with ApiServer(scratch / "api") as server, closing(Cluster()) as cluster:
        namespace, network = Namespace(server, cluster.root), Network(cluster)
        env = recording.env | SMALL_SEGMENTS | {"PGPOD_SYNCHRONOUS_REPLICAS": 1}
        a, b, c = members = cluster.launch(tapped(cluster.plan_with_lease(namespace, 3, network, **env)))
        c.post("/cluster/switchover", {"candidate": b.name}, headers={"Idempotency-Key": "the-key"}).ok()
        cluster.settle()
        network.cut_from_kubernetes(b)
        recording.wait_for_call("confirm")
        network.heal()
        lost = cluster.settle()
        with recording.refusing("pledge"):
            lost.kill()
            recording.wait_for_call("release")
        cluster.settle()
        lost.start()
        primary = cluster.settle()
        a.get("/cluster").ok()
        subprocess.run([*TAP, "doctor", b.address], env=a.environment, cwd="/", capture_output=True, timeout=60)
        recording.wait_for_call("ping")
        primary.post("/pg/demote", {"primary": next(m.address for m in members if m is not primary)})
        cluster.settle()


def run_with_archive(recording, target):
    """Returns what the archive must restore to."""
    with closing(Cluster()) as cluster:
        archive, settings, scripts = (cluster.root / name for name in ("archive", "settings.yaml", "scripts"))
        settings.write_text(SETTINGS)
        scripts.mkdir()
        (scripts / "shrink.sql").write_text(f"{SHRINK}create table notes (note text);\ncheckpoint;\n")
        env = recording.env | archiving(archive, PGPOD_CONFIG=settings, PGPOD_INIT_DIR=scripts)
        env["POSTGRES_INITDB_ARGS"] += " --locale=C --encoding=UTF8"
        a, b = cluster.launch(tapped(cluster.plan(2, **env)))
        until(lambda: backups(a)["backups"], "the first backup is taken")
        write_and_archive(a, "on the first timeline")
        with recording.refusing("take_over"):
            assert a.post("/cluster/switchover").status == 500
        recording.wait_for_call("revoke")
        cluster.settle()
        a.post("/cluster/switchover").ok()
        cluster.settle()
        write_and_archive(b, "on the second timeline")
        moment = now(b)
        write_and_archive(b, "after the moment")
        until_archive(b, missingSegments=0)
        listed = backups(b)
        shutil.copytree(archive, target)
        for call, body in (("fence", {}), ("unfence", {}), ("demote", {"primary": b.address}), ("reinit", {})):
            a.post(f"/pg/{call}", body).ok()
        cluster.settle()
        b.kill()
        a.post("/pg/promote", {"force": True}).ok()
        b.start()
        cluster.settle()
        return {"moment": moment, "listed": listed}


def run_alone(recording):
    """Returns the token that a lone member generates."""
    with closing(Cluster()) as cluster:
        [lone] = tapped([cluster.add("a", **recording.env, **SMALL_SEGMENTS, PGPOD_TOKEN=None)])
        return (lone.start().wait_ready().state / "token").read_text()


def features(value, path=""):
    """Each key that has a value, and each value of an enumeration."""
    if isinstance(value, str) and value.startswith('{"format"'):
        value = json.loads(value)
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in features(item, f"{path}/{key}")}
    if isinstance(value, list):
        return {found for item in value for found in features(item, path)}
    return {(path, value if path.endswith(ENUMERATED) else bool(value))}


def fewest(samples):
    """Enough of them to show every feature."""
    left, chosen = [(features(sample), sample) for sample in samples], []
    while left := [(new, sample) for new, sample in left if new]:
        shown, sample = max(left, key=lambda pair: len(pair[0]))
        chosen.append(sample)
        left = [(new - shown, sample) for new, sample in left]
    return chosen


def grouped(notes, key, sample):
    groups = defaultdict(list)
    for note in notes:
        groups[note[key]].append(sample(note))
    return {name: fewest(groups[name]) for name in sorted(groups)}


def without_descriptions(schema):
    if isinstance(schema, dict):
        kept = {
            key: item for key, item in schema.items() if not (key in ("description", "title") and type(item) is str)
        }
        return {key: without_descriptions(item) for key, item in kept.items()}
    return schema


def dump(name, groups):
    """One sample on each line."""
    lines = (
        f"{json.dumps(key)}: [\n" + ",\n".join(map(json.dumps, value)) + "\n]"
        if isinstance(value, list)
        else f"{json.dumps(key)}: {json.dumps(value)}"
        for key, value in groups.items()
    )
    (release.GOLDEN / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    with tempfile.TemporaryDirectory(prefix="pgpod-golden-") as name:
        scratch = Path(name)
        scratch.chmod(0o755)
        recording = Recording(scratch)
        expected = run_with_archive(recording, scratch / "archive")
        token = run_alone(recording)
        run_with_lease(recording, scratch)
        schemas = subprocess.check_output([*TAP, "schemas"], env={"PYTHONPATH": str(recording.source)}, timeout=60)

        shutil.rmtree(release.GOLDEN, ignore_errors=True)
        shutil.copytree(scratch / "archive", release.GOLDEN / "archive")
        (release.GOLDEN / "token").write_text(token)
        dump("archive.json", expected)
        dump("exports.json", public_exports(recording.source))
        dump("schemas.json", without_descriptions(json.loads(schemas)))
        dump("state.json", grouped(recording.notes("file"), "name", lambda note: note["content"]))
        dump("peers.json", grouped(recording.notes("peer"), "path", lambda note: note))
        dump("kubernetes.json", {"leases": fewest(recording.notes("lease")), "pods": fewest(recording.notes("pod"))})


if __name__ == "__main__":
    main()
