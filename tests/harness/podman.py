"""Builds the Dockerfile with podman, in storage of its own, on a base that is made here and not pulled."""

import os
import shutil
import ssl
import subprocess
import tarfile
import tempfile
from pathlib import Path

from scripts.sources import own_tools
from tests.harness.tools import need_root, program

CHECKOUT = Path(__file__).parents[2]
IMAGE = "localhost/pgpod:dev"
STAND_IN = "localhost/postgres-stand-in"
_BUILD = ("build", "--format", "docker", "--layers", "--pull-never", "--network", "host", "--isolation", "chroot")
# podman would add the passwd entry, and the writable /tmp and /run, that Kubernetes does not.
_RUN = ("--cgroups=no-conmon", "--passwd=false", "--read-only-tmpfs=false", "--pull=never")
_LIMITS = ("--ulimit", "nofile=4096:4096", "--ulimit", "nproc=4096:4096")


def podman(*arguments, check=True, timeout=120):
    storage = own_tools() / ".images"
    own = ["--root", storage / "root", "--runroot", "/run/pgpod-images", "--tmpdir", "/run/pgpod-images/tmp"]
    plain = ["--cgroup-manager", "cgroupfs", "--events-backend", "none", "--runtime", program("runc")]
    argv = [str(word) for word in (program("podman"), *own, *plain, *arguments)]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout)
    assert not (check and done.returncode), f"podman {arguments}: {done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done


def podman_run(*arguments, **options):
    return podman("run", *_RUN, *_LIMITS, *arguments, **options)


def base_image():
    """$TEST_BASE_IMAGE, such as postgres:17, is pulled; else the stand-in is made."""
    need_root()
    if named := os.environ.get("TEST_BASE_IMAGE"):
        podman("pull", named, timeout=900)
        return named
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        if podman("image", "exists", "localhost/debian:13", check=False).returncode:
            debootstrap = [program("debootstrap"), "--variant=minbase", "trixie", f"{scratch}/debian"]
            subprocess.run([program("unshare"), "--mount", *debootstrap], check=True, timeout=900)
            shutil.rmtree(f"{scratch}/debian/var/cache/apt/archives")
            _import_tree(Path(scratch, "debian"), "localhost/debian:13")
            shutil.rmtree(f"{scratch}/debian")
        shutil.copy(ssl.get_default_verify_paths().cafile, f"{scratch}/trusted.crt")
        build("-t", STAND_IN, "-f", CHECKOUT / "tests/image/stand-in.Dockerfile", scratch)
    return STAND_IN


def build_image(base):
    build("--build-arg", f"BASE={base}", "-t", IMAGE, CHECKOUT)


def build(*arguments):
    podman(*_BUILD, *arguments, timeout=1200)


def _import_tree(root, name):
    with tempfile.NamedTemporaryFile(suffix=".tar", dir=root.parent) as archive:
        with tarfile.open(archive.name, "w") as tar:
            tar.add(root, ".")
        podman("import", archive.name, name, timeout=300)
