"""Parses the command line."""

import argparse
import signal
import sys
from collections.abc import Sequence

from suffice.commands import bench, calibrate, chat, circuit, frost, record, replay, report, serve

_ANALYSIS_MODULES = {
    "accelerate",
    "aiohttp",
    "datasets",
    "entmax",
    "filelock",
    "jinja2",
    "math_verify",
    "matplotlib",
    "numpy",
    "peft",
    "scipy",
    "tqdm",
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="suffice",
        description="Serve a reasoning model on vLLM, with early exit from its reasoning.",
    )
    parser.set_defaults(takes_vllm_flags=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (serve, chat, record, replay, calibrate, circuit, report, bench, frost):
        command.add_command(commands)
    return parser


def _install_signal_handlers() -> None:
    """Raise SystemExit on termination signals, so that vLLM's child processes are shut down."""
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) is signal.SIG_DFL:  # nohup sets SIGHUP to SIG_IGN.
            signal.signal(signal_number, lambda number, _: sys.exit(128 + number))


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    args, unknown_arguments = parser.parse_known_args(argv)
    if unknown_arguments and not args.takes_vllm_flags:
        parser.error(f"unrecognized arguments: {' '.join(unknown_arguments)}")
    args.vllm_flags = unknown_arguments
    from suffice_engine.errors import SufficeError

    _install_signal_handlers()
    try:
        args.run(args)
    except KeyboardInterrupt:
        sys.exit(130)
    except (SufficeError, OSError) as error:
        sys.exit(f"suffice: {error}")
    except ModuleNotFoundError as error:
        if error.name not in _ANALYSIS_MODULES:
            raise
        sys.exit(f"suffice: {error.name} is missing; install the analysis extra")
