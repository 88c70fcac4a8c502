"""The Kubernetes manifest, and the state volume of each deployment file."""

import re
from copy import deepcopy

import kubernetes_validate
import pytest
import yaml

from suffice_server.configuration import get_default_state_directory
from tests.support.docs import REPOSITORY_ROOT
from tests.support.server_helpers import parse_server_flags

RESOURCES = list(yaml.safe_load_all((REPOSITORY_ROOT / "deployment/kubernetes.yaml").read_text()))
STATEFUL_SET, *SERVICES = RESOURCES
POD = STATEFUL_SET["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]


@pytest.mark.parametrize("version", ["1.30", kubernetes_validate.latest_version()])
def test_manifest_matches_the_kubernetes_schema(version):
    for resource in RESOURCES:
        kubernetes_validate.validate(resource, version, strict=True)


def test_schema_validation_rejects_a_misspelled_field():
    resource = deepcopy(STATEFUL_SET)
    resource["spec"]["template"]["spec"]["containers"][0]["livenesProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError, match="livenesProbe"):
        kubernetes_validate.validate(resource, "1.30", strict=True)


def test_probes_and_services_reach_the_server(server, checkpoint):
    arguments, _ = parse_server_flags(checkpoint(), *CONTAINER["args"][1:])
    (port,) = CONTAINER["ports"]
    assert (arguments.host, arguments.port) == ("0.0.0.0", port["containerPort"])
    for name in ("startupProbe", "readinessProbe", "livenessProbe"):
        request = CONTAINER[name]["httpGet"]
        assert request["port"] == port["name"]
        assert server.http.get(request["path"]).status_code == 200
    for service in SERVICES:
        assert service["spec"]["selector"] == POD["metadata"]["labels"]
        assert service["spec"]["ports"][0]["targetPort"] == port["name"]
    delay = CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert 0 < arguments.shutdown_timeout < POD["spec"]["terminationGracePeriodSeconds"] - delay


def test_default_state_directory_is_on_a_volume_in_every_deployment(monkeypatch):
    dockerfile = (REPOSITORY_ROOT / "docker/Dockerfile").read_text()
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", re.search(r"ENV HOME=(\S+)", dockerfile)[1])
    mount_path = str(get_default_state_directory().parent)
    assert f"VOLUME {mount_path}\n" in dockerfile

    compose = yaml.safe_load((REPOSITORY_ROOT / "docker/compose.yaml").read_text())
    assert "state" in compose["volumes"]
    for name in ("gpu", "cpu"):
        assert f"state:{mount_path}" in compose["services"][name]["volumes"]

    claims = STATEFUL_SET["spec"]["volumeClaimTemplates"]
    assert "state" in [claim["metadata"]["name"] for claim in claims]
    assert {"name": "state", "mountPath": mount_path} in CONTAINER["volumeMounts"]
