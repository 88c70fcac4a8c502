"""Resets the server's metrics, and runs a real Prometheus against a server."""

import json
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx

from tests.support.docs import REPOSITORY_ROOT

DOCKER_DIRECTORY = REPOSITORY_ROOT / "docker"


def reset_metrics():
    """Clear every series. Metrics are global, so they outlive a test's server."""
    from suffice_server.metrics import get_metrics

    metrics = get_metrics()
    metrics.totals_by_model.clear()
    for collector in vars(metrics).values():
        if getattr(collector, "_labelnames", None):
            collector.clear()


@contextmanager
def run_prometheus(server, directory, scrape_interval="300ms", rate_interval="1m"):
    """Scrape `server`. Yield a function that returns the dashboard queries without its data."""
    config = (DOCKER_DIRECTORY / "prometheus/prometheus.yml").read_text()
    config = config.replace("suffice:8000", server.url.removeprefix("http://"))
    (directory / "prometheus.yml").write_text(config.replace("15s", scrape_interval))
    shutil.copy(DOCKER_DIRECTORY / "prometheus/alerts.yml", directory)
    panels = json.loads((DOCKER_DIRECTORY / "grafana/dashboard.json").read_text())["panels"]
    queries = {
        target["expr"].replace("$__rate_interval", rate_interval)
        for panel in panels
        for target in panel["targets"]
    }
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"

    def has_data(query):
        with suppress(httpx.ConnectError):
            response = httpx.get(f"http://{address}/api/v1/query", params={"query": query})
            results = response.json()["data"]["result"] if response.is_success else []
            return any(
                result["value"][1] != "NaN" and result["metric"].get("model_name") == "m"
                for result in results
            )
        return False

    command = ["prometheus", "--config.file=prometheus.yml", f"--web.listen-address={address}"]
    command.append("--storage.tsdb.path=data")  # Debian's default is the system-wide database.
    with subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL) as process:
        try:
            yield lambda: [query for query in queries if not has_data(query)]
        finally:
            process.terminate()
