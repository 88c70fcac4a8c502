import os
import shutil
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

from tests.support.checkpoint import TEMPLATES, write_checkpoint
from tests.support.fake_server import run_fake_server

os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolate_default_state_directory(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Return a function from a model family to its checkpoint directory."""
    root = tmp_path_factory.mktemp("models")
    # The directories are numbered because `auto` selects its fallback by model name.
    directories = {family: root / str(index) for index, family in enumerate(TEMPLATES)}
    return cache(lambda family="qwen3": write_checkpoint(directories[family], family))


@pytest.fixture(scope="module")
def shared_server(checkpoint):
    from suffice_server.configuration import ServerConfig

    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    config = ServerConfig(stop_policy="confidence", audit_rate=0)
    with run_fake_server(checkpoint(), flags, config) as fake_server:
        yield fake_server


@pytest.fixture
def server(shared_server):
    """Return vLLM's server over FakeEngineCore, with `confidence` as the default policy."""
    core = shared_server.core
    core.requests, core.per_step, core.delay, core.has_prefix_cache = [], (1, 1), 0, True
    shared_server.app.state.suffice.engine.config.audit_rate = 0
    yield shared_server
    shared_server.wait_until_idle()


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser.new_page()
        browser.close()


def pytest_collection_modifyitems(items):
    """Run the tests with real models last, because they need every core."""
    items.sort(key=lambda item: item.get_closest_marker("real") is not None)
