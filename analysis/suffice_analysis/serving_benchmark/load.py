"""Sends problems to a server and times the response streams."""

import asyncio
import json
import uuid
import zlib
from bisect import bisect
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from time import monotonic
from typing import Any

import aiohttp

from suffice_analysis.datasets.grading import is_correct
from suffice_analysis.datasets.problems import Problem
from suffice_analysis.recording.store import SamplingSettings
from suffice_analysis.serving_benchmark.results import Run, Timing
from suffice_client.client import StopPolicy
from suffice_client.types import EarlyStop
from suffice_engine.errors import SufficeError

_NO_TIMEOUT = aiohttp.ClientTimeout()
_WARM_UP_REQUEST = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}


async def run_load(
    url: str,
    label: str,
    policy: StopPolicy,
    problems: Sequence[Problem],
    settings: SamplingSettings,
    concurrency: int,
    on_response: Callable[[], object],
) -> Run:
    """Send `problems` from `concurrency` clients. `on_response` is called as each one ends."""
    semaphore = asyncio.Semaphore(concurrency)
    common_fields = settings.get_sampling_parameters() | {
        "stop_policy": policy,
        "max_tokens": settings.max_reasoning_tokens + settings.max_answer_tokens,
        "cache_salt": uuid.uuid4().hex,  # Prevents prefix cache hits between runs.
    }
    chunk_times: list[float] = []
    end_times: list[float] = []

    async def send_problem(session: aiohttp.ClientSession, problem: Problem) -> tuple[Timing, str]:
        seed = zlib.crc32(f"{settings.seed}/{problem.id}".encode())
        chunks = _stream_chunks(session, common_fields | problem.build_request() | {"seed": seed})
        async with semaphore:
            result = await _measure_stream(problem.key, chunks, chunk_times)
        end_times.append(monotonic())
        on_response()
        return result

    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    try:
        async with aiohttp.ClientSession(url, connector=connector, timeout=_NO_TIMEOUT) as session:
            async for _ in _stream_chunks(session, common_fields | _WARM_UP_REQUEST):
                pass
            start_time = monotonic()
            results = await asyncio.gather(
                *(send_problem(session, problem) for problem in problems)
            )
            seconds = monotonic() - start_time
    except aiohttp.ClientError as error:
        raise SufficeError(f"the connection to {url} failed: {error}") from None
    for problem, (timing, answer) in zip(problems, results, strict=True):
        timing.is_correct = is_correct(problem.answer, answer)
    rate = compute_saturated_rate(start_time, chunk_times, end_times, concurrency)
    return Run(label, concurrency, seconds, [timing for timing, _ in results], rate)


def compute_saturated_rate(
    start_time: float, chunk_times: Sequence[float], end_times: Sequence[float], client_count: int
) -> float:
    """Return the requests per second until the first client became idle.

    The completed work is the request count times the fraction of chunks received by then.
    """
    idle_time = end_times[-min(client_count, len(end_times))]
    completed_fraction = bisect(chunk_times, idle_time) / len(chunk_times)
    return len(end_times) * completed_fraction / (idle_time - start_time)


async def _stream_chunks(
    session: aiohttp.ClientSession, body: dict[str, Any]
) -> AsyncIterator[dict[str, Any]]:
    """Yield untyped JSON chunks. Building the SDK's typed ones would take CPU from the server."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    async with session.post("/v1/chat/completions", json=body) as response:
        if not response.ok:
            raise SufficeError(f"the server rejected a request: {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                if "error" in (chunk := json.loads(line.removeprefix(b"data: ").decode())):
                    raise SufficeError(f"a request failed on the server: {chunk['error']}")
                yield chunk


async def _measure_stream(
    problem_key: str, chunks: AsyncIterator[dict[str, Any]], chunk_times: list[float]
) -> tuple[Timing, str]:
    """Return the timing and the answer text. Append each chunk's arrival time to `chunk_times`."""
    timing, answer, start_time = Timing(problem_key), "", monotonic()
    calls_by_index: dict[int, dict[str, str]] = defaultdict(lambda: {"name": "", "arguments": ""})
    async for chunk in chunks:
        chunk_times.append(monotonic())
        elapsed_seconds = chunk_times[-1] - start_time
        if timing.seconds:
            latency = elapsed_seconds - timing.seconds
            timing.max_inter_token_latency = max(timing.max_inter_token_latency, latency)
        timing.seconds = elapsed_seconds
        for choice in chunk["choices"]:
            answer += choice["delta"].get("content") or ""
            for call in choice["delta"].get("tool_calls") or ():
                for field in ("name", "arguments"):
                    calls_by_index[call["index"]][field] += call["function"].get(field) or ""
        if timing.time_to_first_answer is None and (calls_by_index or answer.strip()):
            timing.time_to_first_answer = elapsed_seconds
        if usage := chunk.get("usage"):
            timing.token_count += usage["completion_tokens"]
        if "early_stop" in chunk:
            report = EarlyStop.model_validate(chunk["early_stop"])
            timing.token_count += report.overhead
            timing.is_stopped = report.stopped
            timing.recomputed_token_count = report.recomputed_tokens
    # Grading reads tool calls as the model writes them.
    for call in calls_by_index.values():
        name, arguments = json.dumps(call["name"]), call["arguments"] or "{}"
        answer += f'<tool_call>{{"name": {name}, "arguments": {arguments}}}</tool_call>'
    return timing, answer
