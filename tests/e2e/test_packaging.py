"""Installs the package outside the checkout and serves a request from that installation."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.http_client import send_chat
from tests.support.real_server import launch_real_server
from tests.support.tiny_model import TINY_MODEL_FLAGS

pytestmark = [pytest.mark.real, pytest.mark.slow]

REPOSITORY_ROOT = Path(__file__).parents[2]
PACKAGE_DATA_PATTERNS = (
    "suffice_engine/calibration/profiles/smollm3-3b.json",
    "suffice_kernels/**/decode.cu",
    "suffice_kernels/**/primitives.cuh",
    "suffice_analysis/report/page.html",
)


def assert_installation_serves(environment_directory, model_directory, monkeypatch):
    (site_packages,) = environment_directory.glob("lib/*/site-packages")
    assert all(any(site_packages.glob(pattern)) for pattern in PACKAGE_DATA_PATTERNS)
    subprocess.run([environment_directory / "bin/suffice", "--help"], check=True)
    monkeypatch.setattr(sys, "executable", str(environment_directory / "bin/python"))
    with launch_real_server(model_directory, *TINY_MODEL_FLAGS) as server:
        assert "export " in server.http.get("/playground/api.js").text
        reply = send_chat(server, "Hi", max_tokens=200, ignore_eos=True, thinking_token_budget=0)
    assert reply.report["stopped"]


def copy_docker_context(destination):
    """Copy the paths that .dockerignore includes."""
    patterns = (REPOSITORY_ROOT / ".dockerignore").read_text().split()
    names = [pattern[1:] for pattern in patterns if pattern.startswith("!")]
    destination.mkdir()
    subprocess.run(["cp", "-r", "--parents", *names, destination], cwd=REPOSITORY_ROOT, check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_installation_serves(source, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pip, environment_directory = [sys.executable, "-m", "pip", "-q"], tmp_path / "env"
    requirement = f"git+{REPOSITORY_ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", REPOSITORY_ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    venv.create(environment_directory, symlinks=True)
    install = [*pip, "--python", environment_directory, "install", "--no-deps", requirement]
    subprocess.run(install, check=True)
    # This adds the dependencies but not the editable checkout: nested .pth files are not read.
    (site_packages,) = environment_directory.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(str(Path(pytest.__file__).parents[1]))
    assert_installation_serves(environment_directory, checkpoint("r1"), monkeypatch)


def test_docker_installation_does_not_use_the_default_python(checkpoint, tmp_path, monkeypatch):
    from uv import find_uv_bin

    monkeypatch.chdir(tmp_path)
    copy_docker_context(tmp_path / "context")
    command_directory = tmp_path / "bin"
    command_directory.mkdir()
    (command_directory / "uv").symlink_to(find_uv_bin())
    for name in ("python", "python3", "pip"):
        (command_directory / name).symlink_to(shutil.which("false"))
    monkeypatch.setenv("PATH", str(command_directory), prepend=os.pathsep)
    subprocess.run(["context/docker/install.sh", "cpu", "env"], check=True)
    shutil.rmtree("context")
    assert_installation_serves(tmp_path / "env", checkpoint("r1"), monkeypatch)
