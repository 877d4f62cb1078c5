"""The Istio objects, against the models that cloudcoil generates from Istio's own CRDs.

The releases of those models that know Istio 1.25 or later need Python 3.14, so they run in an environment of their own.
"""

import json
import subprocess
import sys
from pathlib import Path

import yaml

from scripts.programs import python
from tests.harness.kube import MANIFESTS
from tests.harness.tools import program

MODELS = "cloudcoil-models-istio==1.31.0.1"
VALIDATE = """
import importlib, json, sys
from pydantic import ValidationError

for item in json.load(sys.stdin):
    module = item["apiVersion"].replace(".istio.io/", ".")
    model = getattr(importlib.import_module(f"cloudcoil.models.istio.{module}"), item["kind"])
    try:
        model.model_validate_json(json.dumps(item), extra="forbid", strict=True, by_name=False)
        print("valid")
    except ValidationError as error:
        print(json.dumps(str(error)))
"""


def istio_objects(overlay):
    rendered = subprocess.check_output([program("kubectl"), "kustomize", overlay], timeout=60)
    return [item for item in yaml.safe_load_all(rendered) if ".istio.io/" in item["apiVersion"]]


def test_every_istio_object_is_valid_and_a_misspelt_one_is_not():
    shipped = [item for overlay in sorted(MANIFESTS.glob("overlays/*")) for item in istio_objects(overlay)]
    misspelt = [
        json.loads(json.dumps(item).replace(right, wrong))
        for right, wrong in (("serviceAccounts", "serviceAccount"), ("STRICT", "Strict"), ('"8000"', "8000"))
        for item in shipped
        if right in json.dumps(item)
    ]
    uv = [Path(sys.executable).with_name("uv"), "run", "--quiet", "--no-project", "--isolated"]
    argv = [*uv, "--python", python("3.14"), "--with", MODELS, "python", "-I", "-c", VALIDATE]

    verdicts = subprocess.check_output(argv, input=json.dumps(shipped + misspelt), text=True, timeout=600).splitlines()

    assert verdicts[: len(shipped)] == ["valid"] * 3
    assert ["validation error" in verdict for verdict in verdicts[len(shipped) :]] == [True] * 3
