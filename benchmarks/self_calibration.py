"""A real server calibrates itself on a stream of requests, restarts, and serves fresh ones.

    python -m benchmarks.self_calibration MODEL PROBLEMS FRESH_COUNT [flags of suffice serve]

The last FRESH_COUNT problems are sent greedily under `auto` and under `off`. A system prompt is
moved into the user's message, because Granite 3.3 does not reason if there is one.

Target: at most 0.75 of the baseline's tokens on 60 fresh requests, with at most one fewer correct.
"""

import argparse
import asyncio
import tempfile
from collections.abc import Sequence

from suffice_analysis.datasets.grading import is_correct
from suffice_analysis.datasets.problems import Problem, load_problems
from suffice_analysis.evaluation.summary import estimate_ratio
from suffice_analysis.serving_benchmark.servers import launch_server
from suffice_client import AsyncSuffice

CLIENT_COUNT = 12
MAX_TOKENS = 2048


async def send_problem(
    client: AsyncSuffice, problem: Problem, policy: str
) -> tuple[int, bool, bool]:
    """Return the total tokens, whether the answer is correct, and whether it was stopped."""
    fields = problem.build_request()
    prompt = "\n\n".join(message["content"] for message in fields.pop("messages"))
    reply = await client.chat(
        prompt,
        stop_policy=policy,
        temperature=0,
        max_tokens=MAX_TOKENS,
        extra_body={"think": True, **fields},
    )
    token_count = reply.raw.usage.completion_tokens + reply.early_stop.overhead
    return token_count, bool(is_correct(problem.answer, reply.content)), reply.early_stop.stopped


async def calibrate_server(client: AsyncSuffice, problems: Sequence[Problem]) -> None:
    remaining_problems = iter(problems)

    async def is_stopping() -> bool:
        workloads = (await client.calibration()).data
        return any(entry.state == "stopping" and not entry.is_pool for entry in workloads)

    async def run_client() -> None:
        for problem in remaining_problems:
            print(problem.key, *await send_problem(client, problem, "auto"), flush=True)
            if await is_stopping():
                return

    tasks = [asyncio.create_task(run_client()) for _ in range(CLIENT_COUNT)]
    for task in asyncio.as_completed(tasks):
        await task
        if await is_stopping():
            break
    for task in tasks:
        task.cancel()
    print((await client.calibration()).model_dump_json(indent=2), flush=True)


async def compare_policies(client: AsyncSuffice, problems: Sequence[Problem]) -> None:
    results, baselines = await asyncio.gather(
        *(
            asyncio.gather(*(send_problem(client, problem, policy) for problem in problems))
            for policy in ("auto", "off")
        )
    )
    pairs = list(zip(results, baselines, strict=True))
    ratio = estimate_ratio([(result[0], baseline[0]) for result, baseline in pairs])
    print(
        f"{len(problems)} fresh requests: {sum(result[2] for result in results)} stopped, "
        f"token ratio {ratio.value:.2f} [{ratio.low:.2f}, {ratio.high:.2f}], "
        f"{sum(result[1] for result in results)} correct, "
        f"baseline {sum(baseline[1] for baseline in baselines)}"
    )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("problems")
    parser.add_argument("fresh_count", type=int)
    args, flags = parser.parse_known_args()
    problems = load_problems(args.problems)
    with tempfile.TemporaryDirectory() as state_directory:
        for run_phase, phase_problems in (
            (calibrate_server, problems[: -args.fresh_count]),
            (compare_policies, problems[-args.fresh_count :]),
        ):
            with launch_server(args.model, ["--state-dir", state_directory, *flags]) as server:
                async with AsyncSuffice(f"{server.url}/v1", timeout=None) as client:
                    await run_phase(client, phase_problems)


if __name__ == "__main__":
    asyncio.run(main())
