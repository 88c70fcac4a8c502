"""Parses the arguments of `suffice circuit`."""

import argparse
from pathlib import Path

from suffice import options


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "circuit",
        help="locate the MLPs that end a model's reasoning",
        description="Run the Termination Circuit experiments on recorded traces, using the "
        "recording's model on transformers. Run the command again to resume or to add traces.",
    )
    parser.add_argument("recording", type=Path, metavar="RECORDING", help="from `suffice record`")
    parser.add_argument(
        "sources", nargs="+", metavar="PROBLEMS", help="the problem sources that were recorded"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("circuit.json"),
        help="the circuit file to create or update (default: %(default)s)",
    )
    parser.add_argument(
        "--traces",
        type=options.parse_positive_int,
        default=30,
        metavar="N",
        help="the number of traces to analyze (default: %(default)s)",
    )
    parser.add_argument(
        "--profile",
        type=Path,
        metavar="FILE",
        help="store the circuit's layers in this profile, as the default for --watch",
    )
    parser.set_defaults(run=run_circuit_command)


def run_circuit_command(args: argparse.Namespace) -> None:
    from suffice_analysis.circuit.study import run_study
    from suffice_analysis.output_path import prepare_output_path

    prepare_output_path(args.output, [args.recording, *map(Path, args.sources)])
    run_study(args.recording, args.sources, args.traces, args.output, args.profile)
