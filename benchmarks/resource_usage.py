"""Measures a server's engine steps, CPU time and GPU utilization during a benchmark run."""

import statistics
import threading
import time

import httpx
import psutil
import torch
from prometheus_client.parser import text_string_to_metric_families

USAGE_COLUMNS = (
    "engine steps", "preemptions", "GPU utilization", "API server CPU", "engine CPU", "client CPU",
)  # fmt: skip
_COUNTER_NAMES = ("vllm:iteration_tokens_total_count", "vllm:num_preemptions_total")
_SAMPLE_INTERVAL_SECONDS = 0.1


class ResourceMonitor:
    """Measures from construction until `stop`, for the server at `url` with process id `pid`."""

    def __init__(self, url: str, pid: int) -> None:
        api_server = psutil.Process(pid)
        self._url = url
        self._process_groups = [[api_server], api_server.children(True), [psutil.Process()]]
        self._start_counters = self._read_counters()
        self._start_cpu_seconds = self._read_cpu_seconds()
        self._start_time = time.monotonic()
        self._gpu_samples: list[int] = []
        self._stopped = threading.Event()
        if torch.cuda.is_available():
            threading.Thread(target=self._sample_gpu_utilization, daemon=True).start()

    def stop(self) -> list[str]:
        """Return the values of USAGE_COLUMNS. CPU time is a percentage of one core."""
        self._stopped.set()
        elapsed_seconds = time.monotonic() - self._start_time
        cpu_seconds = zip(self._start_cpu_seconds, self._read_cpu_seconds(), strict=True)
        counters = zip(self._start_counters, self._read_counters(), strict=True)
        return [
            *(f"{end - start:.0f}" for start, end in counters),
            f"{statistics.mean(self._gpu_samples):.0f}%" if self._gpu_samples else "-",
            *(f"{(end - start) / elapsed_seconds:.0%}" for start, end in cpu_seconds),
        ]

    def _sample_gpu_utilization(self) -> None:
        while not self._stopped.wait(_SAMPLE_INTERVAL_SECONDS):
            self._gpu_samples.append(torch.cuda.utilization(0))

    def _read_cpu_seconds(self) -> list[float]:
        return [
            sum(sum(process.cpu_times()[:2]) for process in group) for group in self._process_groups
        ]

    def _read_counters(self) -> list[float]:
        response = httpx.get(f"{self._url}/metrics", follow_redirects=True, timeout=60)
        families = text_string_to_metric_families(response.text)
        samples = [sample for family in families for sample in family.samples]
        return [
            sum(sample.value for sample in samples if sample.name == name)
            for name in _COUNTER_NAMES
        ]
