"""Parses the arguments of `suffice calibrate`."""

import argparse
from pathlib import Path

from suffice import options


def add_command(commands: options.Subparsers) -> None:
    parser = commands.add_parser(
        "calibrate",
        help="create a profile for a model",
        description="Record the prompts, then certify a setting of auto for each risk. "
        "With --from-state, or --recording and no prompts, no model is loaded. "
        "Other flags are passed to vLLM.",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("sources", nargs="*", metavar="PROMPTS", help=options.SOURCES_HELP)
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("profile.json"), help="default: %(default)s"
    )
    parser.add_argument(
        "--recording",
        type=Path,
        help="the recording to use and extend (default: the output, ending in .recording.jsonl)",
    )
    parser.add_argument(
        "--from-state",
        type=Path,
        nargs="+",
        metavar="DIRECTORY",
        help="merge the online calibration in these state directories, instead of recording",
    )
    parser.add_argument(
        "--risk",
        type=float,
        nargs="+",
        default=[0.02, 0.05, 0.1],
        help="maximum fractions of changed answers, one per level (default: 0.02 0.05 0.1)",
    )
    parser.add_argument(
        "--confidence",
        type=float,
        default=0.95,
        help="the confidence level of each bound (default: %(default)s)",
    )
    options.add_recording_options(parser)
    parser.set_defaults(run=run_calibrate_command, takes_vllm_flags=True)


def run_calibrate_command(args: argparse.Namespace) -> None:
    from suffice_analysis.recording.calibration_job import run_calibration, run_state_calibration
    from suffice_engine.errors import SufficeError

    if args.from_state:
        has_options = args.adapter or args.vllm_flags or options.get_sampling_options(args)
        if args.sources or args.recording or has_options:
            raise SufficeError("--from-state takes only --output, --risk and --confidence")
        run_state_calibration(args.model, args.from_state, args.risk, args.confidence, args.output)
        return
    if not args.sources and not args.recording:
        raise SufficeError("specify PROMPTS to calibrate on, --recording or --from-state")
    recording_path = args.recording or args.output.with_suffix(".recording.jsonl")
    config = options.build_recording_config(args, recording_path)
    run_calibration(config, args.risk, args.confidence, args.output)
