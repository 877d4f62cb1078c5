"""The built image, run as people run it."""

import json
import os
import subprocess
import sys

import pytest

from tests.harness.kube import MANIFESTS
from tests.harness.mesh import Mesh
from tests.harness.podman import podman, podman_run
from tests.harness.tools import program

ALONE = "--network=none"
LOCKED_DOWN = ("--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges")
STRANGER = 1000650000


def output(image, *command):
    return podman_run("--rm", ALONE, image, *command).stdout.strip()


@pytest.fixture
def volume(tmp_path):
    (tmp_path / "volume").mkdir()
    return tmp_path / "volume"


def test_any_uid_on_a_read_only_root_through_a_stop_and_a_start(image, start, volume):
    # As the kubelet's fsGroup leaves a new volume.
    (volume / "lost+found").mkdir()
    os.chown(volume, 0, 4242)
    volume.chmod(0o2770)
    stranger = (f"--user={STRANGER}:0", "--group-add=4242", f"--volume={volume}:/pgdata", "--env=PGDATA=/pgdata/data")
    container = start(ALONE, *LOCKED_DOWN, *stranger, image).wait_until_healthy()

    assert container.run("getent", "passwd", STRANGER, check=False).returncode == 2
    assert container.run("touch", "/tmp/file", check=False).returncode == 1
    assert container.run("cat", "/proc/1/cmdline").stdout.split("\0")[1:3] == ["/usr/local/bin/pgpod", "run"]
    assert "primary" in container.run("pgpod", "status").stdout
    assert container.run("pgpod", "restart").returncode == 0
    socket = container.run("sh", "-c", "dirname /dev/shm/*/.s.PGSQL.5432").stdout.strip()
    login = ("-U", "postgres", "-h", socket)
    container.sql("create table kept as select 'row' as it", *login)

    assert container.stop() == 0
    podman("start", container.name)

    assert container.wait_until_healthy().sql("select it from kept", *login) == "row"
    assert "automatic recovery" not in container.logs()
    assert {path.lstat().st_uid for path in volume.rglob("*") if path.name != "lost+found"} == {STRANGER}
    assert all(json.loads(line)["message"] for line in container.logs().splitlines())


def test_the_official_images_variables_and_init_scripts_on_a_volume_mounted_at_pgdata(image, start, volume, tmp_path):
    (tmp_path / "init").mkdir()
    (tmp_path / "init/1.sql").write_text("create table seeded (it text);")
    (tmp_path / "init/2.sh").write_text(
        """psql -U "$POSTGRES_USER" "$POSTGRES_DB" -c "insert into seeded values ('sh')" """
    )
    # Only the order of the image's locale puts these two right.
    (tmp_path / "init/a.sh").write_text('pg_ctl -w restart; "${psql[@]}" -c "update seeded set it = it || \'-a\'"')
    (tmp_path / "init/B.sh").write_text("PGHOST= docker_process_sql -c \"update seeded set it = it || '-B'\"")
    variables = ("--env=POSTGRES_USER=shop", "--env=POSTGRES_PASSWORD=the-shops-own", "--env=POSTGRES_DB=orders")
    variables += ("--env=POSTGRES_INITDB_ARGS=--auth=scram-sha-256",)
    mounts = (
        f"--volume={volume}:{output(image, 'printenv', 'PGDATA')}",
        f"--volume={tmp_path}/init:/docker-entrypoint-initdb.d",
    )

    container = start(ALONE, *variables, *mounts, image, "-c", "work_mem=9MB").wait_until_healthy()

    over_tcp = "postgresql://shop:the-shops-own@127.0.0.1/orders"
    assert container.sql("select it, current_setting('work_mem') from seeded", over_tcp) == "sh-a-B|9MB"
    assert container.sql("select current_user", "-U", "shop", "orders") == "shop"
    assert (volume / "PG_VERSION").exists()


def test_in_the_layout_of_18_a_volume_at_the_former_place_is_refused(image, volume):
    layout = "--env=PGDATA=/var/lib/postgresql/18/docker"

    refused = podman_run("--rm", ALONE, layout, f"--volume={volume}:/var/lib/postgresql/data", image, check=False)

    assert refused.returncode == 2
    assert "mount it at /var/lib/postgresql" in refused.stderr
    assert list(volume.iterdir()) == []


def test_swapping_it_in_keeps_the_volume_and_the_command_and_so_does_swapping_back(base, image, start, volume):
    os.chown(volume, 999, 999)
    mount = f"--volume={volume}:{output(image, 'printenv', 'PGDATA')}"
    command = ("postgres", "-c", "max_connections=42")
    podman_run("--rm", ALONE, "--user=postgres", mount, base, "initdb")

    def start_plain():
        plain = start(ALONE, "--user=postgres", mount, base, *command)
        plain.wait_until(lambda: not plain.run("pg_isready", check=False).returncode, "plain PostgreSQL is up")
        return plain

    before = start_plain()
    before.sql("create table kept as select 'old' as it")
    before.sql("alter system set work_mem = '11MB'")
    assert before.stop() == 0

    swapped = start(ALONE, "--env=POSTGRES_PASSWORD=as-it-was", mount, image, *command).wait_until_healthy()
    settings = "current_setting('max_connections'), current_setting('work_mem')"
    assert swapped.sql(f"select it, {settings} from kept") == "old|42|11MB"
    swapped.sql("insert into kept values ('new')")
    assert swapped.stop() == 0

    assert start_plain().sql("select count(*) from kept") == "2"


def test_a_cluster_that_another_image_made_runs_under_a_strange_uid_on_a_read_only_root(base, image, start, volume):
    os.chown(volume, 999, 999)
    mount = f"--volume={volume}:{output(image, 'printenv', 'PGDATA')}"
    podman_run("--rm", ALONE, "--user=postgres", mount, base, "initdb")
    control = (volume / "global/pg_control").read_bytes()
    stranger = (ALONE, *LOCKED_DOWN, "--tmpfs=/var/run/postgresql:mode=1777", f"--user={STRANGER}:0", mount, image)

    refused = podman_run("--rm", *stranger, check=False)
    assert refused.returncode == 2
    assert "owner" in refused.stderr
    for path in (volume, *volume.rglob("*")):
        os.chown(path, STRANGER, 0)

    container = start(*stranger).wait_until_healthy()
    system_id = int(container.sql("select system_identifier from pg_control_system()"))
    assert system_id == int.from_bytes(control[:8], sys.byteorder)


def test_the_healthcheck_follows_the_port_and_fails_when_postgres_is_down(image, start):
    container = start(ALONE, "--env=PGPOD_LISTEN=:9000", image).wait_until_healthy()

    container.run("pgpod", "fence")

    assert podman("healthcheck", "run", container.name, check=False).returncode == 1
    assert "pgpod unfence" in container.run("pgpod-healthcheck", check=False).stdout


def test_other_commands_run_as_they_are_and_bad_settings_are_exit_2(image):
    assert output(image, "postgres", "--version").startswith("postgres (PostgreSQL)")
    assert "pgport: 5432" in output(image, "check")
    refused = podman_run("--rm", ALONE, "--env=PGPOD_STOP_TIMEOUT=0", image, check=False)
    assert refused.returncode == 2
    assert "PGPOD_STOP_TIMEOUT" in refused.stdout + refused.stderr
    powerless = podman_run("--rm", ALONE, *LOCKED_DOWN, image, check=False)
    assert powerless.returncode == 2
    assert "--user" in powerless.stderr


def test_it_has_bytecode_and_no_build_tools(image):
    assert output(image, "sh", "-c", "for it in gcc cc make pip pip3 uv; do command -v $it; done; ls /opt") == "pgpod"
    loading = podman_run("--rm", ALONE, "--read-only", "--env=PYTHONVERBOSE=1", image, "pgpod", "check").stderr
    sources = [line for line in loading.splitlines() if line.startswith("# code object from")]
    assert len(sources) > 100
    assert [line for line in sources if not line.endswith(".pyc'")] == []


def test_the_services_of_the_compose_file_form_a_cluster(image, start, tmp_path):
    """Compose reads the file; podman then runs each service with the options that it gives."""
    secrets = dict.fromkeys(("POSTGRES_PASSWORD", "PGPOD_TOKEN", "PGPOD_REPLICATION_PASSWORD"), "for-compose")
    argv = [program("docker-compose"), "--file", MANIFESTS / "compose.yaml", "config", "--format=json"]
    services = json.loads(subprocess.check_output(argv, env=secrets, timeout=60))["services"]
    with Mesh() as network:
        hosts = {name: network.add(name, redirected=False) for name in services}
        names = [f"--add-host={name}:{host.ip_address}" for name, host in hosts.items()]
        one, two = (
            start(f"--network=ns:/proc/{hosts[name].pid}/ns/net", *names, *_options(service), service["image"])
            for name, service in services.items()
        )
        one.wait_until_healthy().sql("create table kept as select 'row' as it")
        two.wait_until_healthy().run("pgpod", "switchover")

        assert two.sql("select it, pg_is_in_recovery() from kept") == "row|f"
        assert one.wait_until_healthy().sql("select pg_is_in_recovery()") == "t"


def _options(service):
    return [
        f"--hostname={service['hostname']}",
        f"--user={service['user']}",
        f"--read-only={service['read_only']}",
        *(f"--cap-drop={capability}" for capability in service["cap_drop"]),
        *(f"--tmpfs={place}" for place in service["tmpfs"]),
        *(f"--volume={volume['target']}" for volume in service["volumes"]),
        *(f"--env={name}={value}" for name, value in service["environment"].items()),
    ]


def test_a_pooler_under_any_uid_on_a_read_only_root_holds_its_clients_through_a_restart(image, start):
    password = "--env=PGPOD_POOLER_PASSWORD=for-the-pooler"
    own = ("--env=PGPOD_APP_USER=app", "--env=PGPOD_APP_PASSWORD=for-the-app", "--env=PGPOD_ADDRESS=127.0.0.1")
    member = start(ALONE, password, *own, image).wait_until_healthy()
    beside = (f"--network=container:{member.name}", f"--user={STRANGER}:0", "--env=PGPOD_PEERS=127.0.0.1")
    ports = ("--env=PGPORT=6432", "--env=PGPOD_LISTEN=:8001")
    pooler = start(*beside, *LOCKED_DOWN, password, *ports, image, "pooler").wait_until_healthy()

    assert pooler.run("cat", "/proc/1/cmdline").stdout.split("\0")[1:3] == ["/usr/local/bin/pgpod", "pooler"]
    assert "drain poolers" in member.run("pgpod", "restart", "--json").stdout
    assert pooler.sql("select current_user", "postgresql://app:for-the-app@127.0.0.1:6432/app") == "app"
    assert pooler.stop() == 0
