import shutil

import pytest

from suffice.main import main
from tests.support.analysis_problems import build_math_row, write_json_lines
from tests.support.fake_server import use_fake_core


@pytest.fixture(scope="session")
def run_command():
    """Return a function that runs `suffice` in this process, over FakeEngineCore."""

    def run_with_fake_core(*arguments):
        with use_fake_core():
            main([str(argument) for argument in arguments])

    return run_with_fake_core


@pytest.fixture(scope="session")
def problems_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("problems") / "sums.jsonl"
    return write_json_lines(path, map(build_math_row, range(100, 140)))


@pytest.fixture(scope="session")
def recording_path(run_command, checkpoint, problems_path):
    path = problems_path.with_name("recording.jsonl")
    run_command("record", checkpoint("phi4"), problems_path, "-o", path, "--compare", 10)
    return path


@pytest.fixture
def recording_copy(recording_path, tmp_path):
    return shutil.copy(recording_path, tmp_path / "copy.jsonl")
