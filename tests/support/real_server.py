"""Runs `suffice serve` on real vLLM in a child process."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx

from suffice_analysis.serving_benchmark.servers import launch_server
from tests.support.tiny_model import SHARED_GPU_FLAGS

_LOG_TAIL_LENGTH = 12000


@contextmanager
def launch_real_server(
    model: str | Path, *flags: str, audit_rate: float = 0
) -> Iterator[SimpleNamespace]:
    """Yield the launched server's attributes and an `http` client. Print its log on exit."""
    all_flags = [*flags, "--served-model-name", "m", "--audit-rate", str(audit_rate)]
    if "--kv-cache-memory-bytes" in flags:
        all_flags += SHARED_GPU_FLAGS
    with (
        launch_server(str(model), all_flags) as server,
        httpx.Client(base_url=server.url, timeout=1800) as http,
    ):
        try:
            yield SimpleNamespace(**vars(server), http=http)
        finally:
            print(server.log.read_text(errors="replace")[-_LOG_TAIL_LENGTH:])
