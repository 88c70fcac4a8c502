"""Parses the arguments of `suffice report`."""

import argparse
from pathlib import Path

from suffice import options


def add_command(commands: options.Subparsers) -> None:
    parser = commands.add_parser("report", help="render a recording as one HTML page")
    options.add_replay_options(parser, "also show this policy")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("report.html"), help="default: %(default)s"
    )
    parser.add_argument("--circuit", type=Path, metavar="FILE", help="from `suffice circuit`")
    parser.set_defaults(run=run_report_command)


def run_report_command(args: argparse.Namespace) -> None:
    from suffice_analysis.report.page import write_report

    write_report(options.build_replay_config(args), args.circuit, args.output)
    print(f"Wrote {args.output}.")
