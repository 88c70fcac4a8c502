"""Parses the arguments of `suffice record`."""

import argparse
from dataclasses import replace
from pathlib import Path

from suffice import options


def add_command(commands: options.Subparsers) -> None:
    parser = commands.add_parser(
        "record",
        help="record traces, probes and the answers after stops",
        description="Generate the items that the recording is missing. Run the command again to "
        "resume or extend it. Other flags are passed to vLLM.",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("sources", nargs="+", metavar="PROBLEMS", help=options.SOURCES_HELP)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="RECORDING")
    options.add_policy_options(parser, "also record the probes and answers of this policy")
    parser.add_argument(
        "--compare",
        type=options.parse_nonnegative_int,
        metavar="N",
        help="record the comparison policies only for the first N problems of each source",
    )
    parser.add_argument(
        "--no-survey",
        dest="probes_exhaustively",
        action="store_false",
        help="run only the probes that a policy requests, not one at every scheduled point",
    )
    options.add_recording_options(parser)
    parser.set_defaults(run=run_record_command, takes_vllm_flags=True)


def run_record_command(args: argparse.Namespace) -> None:
    from suffice_analysis.evaluation.sweeps import parse_sweeps
    from suffice_analysis.recording.job import run_recording

    config = replace(
        options.build_recording_config(args, args.output),
        policies=parse_sweeps(args.policy),
        profile_path=args.profile,
        comparison_count=args.compare,
        probes_exhaustively=args.probes_exhaustively,
    )
    print(f"{args.output} contains {len(run_recording(config).finished_traces)} traces.")
