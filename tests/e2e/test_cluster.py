"""The shipped base and the built image on a real kubelet."""

import json
import shutil

import pytest

from tests.e2e.deployment import MEMBERS
from tests.harness.kube import MANIFESTS


def test_the_services_lead_to_the_right_roles_and_the_doctor_finds_every_member(deployment):
    print(deployment.kubectl("exec", MEMBERS[0], "--", "pgpod", "status"))
    assert deployment.psql("pgpod-rw", "select pg_is_in_recovery()") == "f"
    deployment.wait_until(lambda: deployment.psql("pgpod-ro", "select pg_is_in_recovery()") == "t", "pgpod-ro")
    walks = json.loads(deployment.kubectl("exec", MEMBERS[0], "--", "pgpod", "doctor", "--all", "--json", "pgpod-rw"))
    assert sorted(walk["address"].partition(".")[0] for walk in walks[1:]) == MEMBERS


def test_deleting_the_primarys_pod_loses_no_row_and_leaves_the_services_alone(deployment):
    former, services = deployment.primary(), deployment.services()

    with deployment.writing("the primary's pod deleted"):
        deployment.kubectl("delete", "pod", former)

    assert deployment.primary() != former
    assert deployment.services() == services


@pytest.mark.parametrize("turn", ["first", "second"])
def test_successive_drains_move_the_primary(deployment, turn):
    with deployment.writing(f"the primary's pod drained, the {turn} time"):
        deployment.drain_the_primary()


def test_a_rolling_update_loses_no_row_and_no_container_ever_crashed(deployment, tmp_path):
    """The update swaps in the probes that the meshes' components use."""
    shutil.copytree(MANIFESTS, tmp_path / "shipped")
    update = {"resources": ["shipped/base"], "components": ["shipped/components/exec-probes"]}
    (tmp_path / "kustomization.yaml").write_text(json.dumps(update))

    with deployment.writing("a rolling update"):
        deployment.kubectl("apply", "--kustomize", tmp_path)
        deployment.wait_until_rolled_out("statefulset/pgpod")

    assert "Liveness probe" not in deployment.kubectl("get", "events")
    assert all("exec" in pod["spec"]["containers"][0]["livenessProbe"] for pod in deployment.items("pods").values())
    assert deployment.restarted_pods() == []


def test_an_edit_of_the_config_map_reaches_the_running_pods(deployment):
    pods = [pod["metadata"]["uid"] for pod in deployment.items("pods").values()]
    settings = deployment.items("configmaps")["pgpod"]["data"]["pgpod.yaml"] + "  work_mem: 7MB\n"

    deployment.kubectl("patch", "configmap", "pgpod", "--patch", json.dumps({"data": {"pgpod.yaml": settings}}))

    deployment.wait_until(lambda: deployment.psql("pgpod-rw", "show work_mem") == "7MB", "the new setting")
    assert [pod["metadata"]["uid"] for pod in deployment.items("pods").values()] == pods
