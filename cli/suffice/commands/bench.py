"""Parses the arguments of `suffice bench`."""

import argparse
from pathlib import Path

from suffice import options


def add_command(commands: options.Subparsers) -> None:
    parser = commands.add_parser(
        "bench",
        help="measure the throughput and latency of vLLM and of each policy",
        description="Start the baseline server and then Suffice, and send both the same problems "
        "and seeds. Other flags are passed to `suffice serve`.",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("sources", nargs="+", metavar="PROBLEMS", help=options.SOURCES_HELP)
    options.add_policy_options(parser, "a policy to measure instead of off and auto")
    parser.add_argument(
        "--clients",
        type=options.parse_positive_int,
        nargs="+",
        default=[1, 64],
        metavar="N",
        help="the numbers of concurrent clients (default: 1 64)",
    )
    parser.add_argument(
        "--turn",
        type=options.parse_positive_int,
        metavar="N",
        help="run both servers and alternate every N problems, to cancel drift in machine speed",
    )
    parser.add_argument("-o", "--output", type=Path, help="also save each request's timing as JSON")
    options.add_sampling_options(parser)
    parser.set_defaults(run=run_bench_command, takes_vllm_flags=True)


def run_bench_command(args: argparse.Namespace) -> None:
    from suffice_analysis.evaluation.sweeps import parse_sweeps
    from suffice_analysis.recording.store import SamplingSettings
    from suffice_analysis.serving_benchmark.suite import BenchmarkConfig, format_runs, run_benchmark

    config = BenchmarkConfig(
        args.model,
        args.vllm_flags,
        parse_sweeps(args.policy or ["off", "auto"]),
        SamplingSettings.from_options(options.get_sampling_options(args)),
        args.clients,
        args.turn,
        args.profile,
    )
    print(format_runs(run_benchmark(config, args.sources, args.output)))
