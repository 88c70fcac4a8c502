"""The savings store: sharing between processes, its bounds, and disk failures."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import pytest

from suffice_engine.calibration.profile import ModelIdentity
from suffice_server import savings_store
from suffice_server.metrics import PolicyLabels
from suffice_server.savings_store import FILE_NAME, SavingsStore

IDENTITY = ModelIdentity(model="m", revision="1")
KEY = (PolicyLabels("auto", "", "live"), "stop_count")
WRITER_SCRIPT = """
import sys
from pathlib import Path
from suffice_engine.calibration.profile import ModelIdentity
from suffice_server.savings_store import PolicyLabels, SavingsStore

store = SavingsStore(Path(sys.argv[1]), ModelIdentity(model="m", revision="1"))
labels = PolicyLabels("auto", "", "live")
store.count_repeats([("stop", 7)])
while True:
    store.add_sums({(labels, "stop_count"): 1, (labels, "request_count"): 1})
    print(store.is_persistent, flush=True)
"""


@pytest.fixture
def log_warning():
    with mock.patch.object(savings_store.logger, "warning") as method:
        yield method


@contextmanager
def reject_file_writes():
    """Make writes to files fail as on a full disk. Unlike permissions, this also binds root."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_oldest_key_is_evicted_at_capacity(monkeypatch, tmp_path):
    monkeypatch.setattr(savings_store, "MAX_TRACKED_KEYS", 3)
    store = SavingsStore(tmp_path, IDENTITY)
    assert store.count_repeats([7, 7, 8, 9, 7, 10]) == [0, 1, 0, 0, 2, 0]
    assert store.count_repeats([8, 7]) == [1, 0]


@pytest.mark.parametrize("difference", [{"revision": "2"}, {"quantization": "fp8"}])
def test_only_stores_of_one_model_identity_share_sums_and_repeats(tmp_path, difference):
    identities = [IDENTITY, IDENTITY.model_copy(update=difference), IDENTITY]
    stores = [SavingsStore(tmp_path, identity) for identity in identities]
    assert [store.add_sums({KEY: 2})[KEY] for store in stores] == [2, 2, 4]
    assert [store.count_repeats([7]) for store in stores] == [[0], [0], [1]]


def test_sums_and_repeats_survive_sigkill_of_a_writer(tmp_path):
    command = [sys.executable, "-c", WRITER_SCRIPT, tmp_path]
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as writer:
        lines = [writer.stdout.readline() for _ in range(5)]
        writer.send_signal(signal.SIGKILL)
    store = SavingsStore(tmp_path, IDENTITY)
    stop_count, request_count = store.add_sums({}).values()
    assert lines == ["True\n"] * 5
    assert stop_count == request_count >= 5
    assert store.count_repeats([("stop", 7)]) == [1]


def test_full_disk_is_logged_once_and_sums_are_saved_when_it_recovers(tmp_path, log_warning):
    SavingsStore(tmp_path, IDENTITY).add_sums({KEY: 10})
    store = SavingsStore(tmp_path, IDENTITY)
    with reject_file_writes():
        sums = [store.add_sums({KEY: 1})[KEY] for _ in range(3)]
        repeat_counts = store.count_repeats([7]) + store.count_repeats([7])
    assert (sums, repeat_counts, store.is_persistent) == ([11, 12, 13], [0, 1], False)
    log_warning.assert_called_once()
    assert str(tmp_path / FILE_NAME) in str(log_warning.call_args.args[1])

    assert store.add_sums({}) == SavingsStore(tmp_path, IDENTITY).add_sums({}) == {KEY: 13}
    assert store.is_persistent


@pytest.mark.parametrize("file_name", ["state", f"state/{FILE_NAME}"])
def test_unusable_path_is_logged_once_and_left_unmodified(tmp_path, log_warning, file_name):
    path = tmp_path / file_name
    path.parent.mkdir(exist_ok=True)
    path.write_text("neither a directory nor a database")
    store = SavingsStore(tmp_path / "state", IDENTITY)
    assert [store.add_sums({KEY: 1})[KEY] for _ in range(2)] == [1, 2]
    log_warning.assert_called_once()
    assert path.read_text() == "neither a directory nor a database"
