"""Runs `suffice serve` as a child process."""

import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

from suffice_engine.errors import SufficeError

_LOG_TAIL_LENGTH = 12000
"""Includes the engine's traceback, which precedes the API server's."""


@dataclass(frozen=True)
class Server:
    url: str
    process: "subprocess.Popen[bytes]"
    log: Path


@contextmanager
def launch_server(model: str, flags: Sequence[str], timeout: float = 1800) -> Iterator[Server]:
    """Yield the server once it is healthy. Raise SufficeError after `timeout` seconds."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "suffice", "serve", model, *flags, "--port", str(port)]
    with NamedTemporaryFile() as log_file, TemporaryDirectory() as state_home:
        # A benchmark must not read or change the state of the user's own server.
        environment = os.environ | {"XDG_STATE_HOME": state_home}
        process = subprocess.Popen(
            command, stdout=log_file, stderr=log_file, env=environment, start_new_session=True
        )
        server = Server(f"http://127.0.0.1:{port}", process, Path(log_file.name))
        try:
            deadline = time.monotonic() + timeout
            while not _is_healthy(server.url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log_tail = server.log.read_text(errors="replace")[-_LOG_TAIL_LENGTH:]
                    raise SufficeError(f"the server did not start:\n{log_tail}")
                time.sleep(0.5)
            yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def launch_servers(model: str, *flag_lists: Sequence[str]) -> Iterator[list[Server]]:
    """Start one server per list of flags, concurrently."""
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            futures = [
                pool.submit(stack.enter_context, launch_server(model, flags))
                for flags in flag_lists
            ]
        yield [future.result() for future in futures]


def _is_healthy(url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False
