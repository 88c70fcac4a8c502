"""Arguments that several commands share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from suffice_analysis.evaluation.comparison import ReplayConfig
    from suffice_analysis.recording.job import RecordingConfig

type Subparsers = argparse._SubParsersAction[argparse.ArgumentParser]

SOURCES_HELP = (
    "a JSONL, JSON, CSV or TSV file, or one of gsm8k, gsm8k-train, math500, aime24 and minerva; "
    "append @FROM:TO for a slice of its rows"
)
_SAMPLING_OPTIONS = {
    "temperature": (float, "sampling temperature (default: 0.6)"),
    "top_k": (int, "top-k sampling limit (default: 20)"),
    "top_p": (float, "nucleus sampling probability (default: 1)"),
    "seed": (int, "base of the per-problem seeds (default: 0)"),
    "max_thinking": (int, "maximum reasoning tokens (default: 4096)"),
    "max_answer": (int, "maximum answer tokens (default: 1024)"),
}


def parse_nonnegative_int(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a non-negative integer, not {text!r}")
    return int(text)


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected an integer of at least 1, not {text!r}")
    return int(text)


def add_policy_options(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--policy",
        action="append",
        default=[],
        help=f"{purpose}: a name, or JSON in which a list of values is a sweep; repeatable",
    )
    parser.add_argument("--profile", type=Path, metavar="FILE", help="the profile for auto")


def add_replay_options(parser: argparse.ArgumentParser, policy_purpose: str) -> None:
    parser.add_argument("recordings", nargs="+", type=Path, metavar="RECORDING")
    add_policy_options(parser, policy_purpose)
    parser.add_argument(
        "--first",
        type=parse_positive_int,
        metavar="N",
        help="use only the first N problems of each source",
    )


def build_replay_config(args: argparse.Namespace) -> "ReplayConfig":
    from suffice_analysis.evaluation.comparison import ReplayConfig

    return ReplayConfig(args.recordings, args.policy, args.profile, args.first)


def add_sampling_options(parser: argparse.ArgumentParser) -> None:
    for name, (value_type, help_text) in _SAMPLING_OPTIONS.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=value_type, metavar="X", help=help_text)


def get_sampling_options(args: argparse.Namespace) -> dict[str, float]:
    """Return the sampling options that were specified."""
    return {name: value for name in _SAMPLING_OPTIONS if (value := getattr(args, name)) is not None}


def add_recording_options(parser: argparse.ArgumentParser) -> None:
    add_sampling_options(parser)
    parser.add_argument("--adapter", metavar="DIRECTORY", help="a LoRA adapter to generate with")
    parser.add_argument(
        "--concurrency",
        type=parse_positive_int,
        default=64,
        metavar="N",
        help="the number of problems to record concurrently (default: %(default)s)",
    )


def build_recording_config(args: argparse.Namespace, path: Path) -> "RecordingConfig":
    from suffice_analysis.recording.job import RecordingConfig

    return RecordingConfig(
        args.model,
        args.sources,
        path,
        get_sampling_options(args),
        concurrency=args.concurrency,
        adapter_path=args.adapter,
        engine_flags=args.vllm_flags,
    )
