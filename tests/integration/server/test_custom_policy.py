"""The example policy, installed beside the built-in ones as its docstring describes."""

import ast
import tomllib

import pytest

from suffice_engine.policies.registry import load_policy_classes
from tests.support.docs import REPOSITORY_ROOT
from tests.support.fake_model import Script
from tests.support.fake_server import run_fake_server
from tests.support.http_client import send_chat

EXAMPLE_PATH = REPOSITORY_ROOT / "examples" / "own_policy.py"


@pytest.fixture
def installed_example(tmp_path, monkeypatch):
    """Write the distribution metadata that installing the documented entry point would."""
    docstring = ast.get_docstring(ast.parse(EXAMPLE_PATH.read_text()))
    groups = tomllib.loads(docstring[docstring.index("[project") :])["project"]["entry-points"]
    ((group, entry_points),) = groups.items()
    lines = [f"[{group}]", *(f"{name} = {value}" for name, value in entry_points.items())]
    metadata_directory = tmp_path / "example_policy-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: example-policy\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE_PATH.parent)
    load_policy_classes.cache_clear()
    yield
    load_policy_classes.cache_clear()


@pytest.fixture
def server(installed_example, checkpoint):
    """Start the server after the installation, because it loads the policies at start."""
    with run_fake_server(checkpoint()) as fake_server:
        yield fake_server


def test_example_policy_is_served_beside_builtin_policies(server):
    names = {policy["name"] for policy in server.http.get("/v1/stop_policies").json()["data"]}
    assert {"reflection", "doubt", "auto"} <= names
    script = Script(think="It is surely 5 then. Wait, is it? Yes.\n")
    assert send_chat(server, script, stop_policy="reflection").report["reason"] == "above_threshold"
    assert send_chat(server, Script(), stop_policy="doubt").report["reason"] == "confident"
