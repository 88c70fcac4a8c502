"""Compares the decode throughput of two servers. Targets: `watch` and `off` cost at most 2% each.

Run from the repository root: python -m benchmarks.decode PAIR MODEL [flags for both servers]

Both servers stay up and their rounds are interleaved, so machine drift affects them equally.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from suffice_analysis.evaluation.summary import estimate_ratio
from suffice_analysis.serving_benchmark.servers import launch_servers

SOFTMAX1_FLAGS = ["--attention", "softmax1"]
FLAG_PAIRS = {
    "watch": (["--watch", "none"], []),
    "off": (["--plain"], []),
    "kernel": (
        [*SOFTMAX1_FLAGS, "--attention-backend", "FLASH_ATTN"],
        [*SOFTMAX1_FLAGS, "--attention-backend", "CUSTOM"],
    ),
}
"""The flags of the baseline server and of the candidate server, by comparison name."""
CLIENT_COUNTS = (1, 16)


def time_round(http: httpx.Client, url: str, client_count: int, args: argparse.Namespace) -> float:
    """Return the seconds that `client_count` concurrent requests take on the server at `url`."""

    def send_request(client_index: int) -> None:
        body = {"prompt": [client_index + 1] * args.context, "max_tokens": args.tokens}
        body |= {"ignore_eos": True, "temperature": 0, "stop_policy": "off"}
        http.post(f"{url}/v1/completions", json=body).raise_for_status()

    with ThreadPoolExecutor(client_count) as pool:
        start_time = time.monotonic()
        list(pool.map(send_request, range(client_count)))
        return time.monotonic() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("pair", choices=FLAG_PAIRS)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=8, help="output tokens per request")
    parser.add_argument(
        "--context", type=int, default=1, help="prompt tokens, cached after the warm-up round"
    )
    parser.add_argument(
        "--rounds", type=int, default=8, help="timed rounds; many short rounds cancel drift best"
    )
    args, common_flags = parser.parse_known_args()
    server_flags = [[*common_flags, *flags] for flags in FLAG_PAIRS[args.pair]]
    with (
        launch_servers(args.model, *server_flags) as (baseline, candidate),
        httpx.Client(timeout=None) as http,
    ):
        for client_count in CLIENT_COUNTS:
            durations = []
            for round_index in range(1 + args.rounds):
                urls = (baseline.url, candidate.url)[:: -1 if round_index % 2 else 1]
                seconds = {url: time_round(http, url, client_count, args) for url in urls}
                durations.append((seconds[baseline.url], seconds[candidate.url]))
            del durations[0]  # The warm-up round.
            baseline_seconds = sum(duration for duration, _ in durations)
            throughput = args.rounds * args.tokens * client_count / baseline_seconds
            ratio = estimate_ratio(durations)
            print(
                f"{client_count} clients: baseline {throughput:.1f} tokens/s, "
                f"candidate over baseline {ratio.value:.3f} [{ratio.low:.3f}, {ratio.high:.3f}]"
            )


if __name__ == "__main__":
    main()
