"""The `suffice serve` command."""

import argparse
from pathlib import Path

_CONFIG_FLAGS = {
    "stop_policy": "--stop-policy",
    "profiles": "--profile",
    "audit_rate": "--audit-rate",
    "state_directory": "--state-dir",
    "risk": "--risk",
    "calibrates_online": "--no-online-calibration",
    "watch": "--watch",
    "max_reasoning_tokens": "--max-reasoning-tokens",
    "max_probe_ratio": "--max-probe-ratio",
    "allowed_policies": "--allowed-policies",
}
"""The flag that sets each field of ServerConfig."""
_PLAIN_VALUES = {"stop_policy": "off", "audit_rate": 0, "watch": [], "calibrates_online": False}
"""The values that describe what `--plain` does anyway."""


def parse_layers(text: str) -> list[int]:
    return [] if text == "none" else [int(layer) for layer in text.split(",")]


def parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "serve",
        help="serve a model",
        usage="suffice serve MODEL [options] [any flag of vllm serve]",
        description="Serves MODEL as `vllm serve` does, with early exit from reasoning. "
        "MODEL may be a FROST checkpoint; for other Softmax₁ weights, set --attention softmax1.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--stop-policy",
        metavar="POLICY",
        help="the policy for requests without stop_policy: a name, or JSON (default: auto)",
    )
    parser.add_argument(
        "--allowed-policies",
        type=parse_names,
        metavar="NAMES",
        help="the comma-separated policies that a request may select; "
        "shadow mode requires off (default: all)",
    )
    parser.add_argument(
        "--max-reasoning-tokens",
        type=int,
        metavar="N",
        help="a reasoning budget for every request, which clients cannot raise (default: none)",
    )
    parser.add_argument(
        "--max-probe-ratio",
        type=float,
        metavar="RATIO",
        help="the most probe tokens per reasoning token, after the first 256 (default: 1)",
    )
    parser.add_argument(
        "--profile",
        dest="profiles",
        type=Path,
        action="append",
        metavar="FILE",
        help="a profile from `suffice calibrate`; repeat it for LoRA adapters",
    )
    parser.add_argument(
        "--audit-rate",
        type=float,
        metavar="FRACTION",
        help="the fraction of stop decisions after which reasoning continues, "
        "to measure savings (default: 0.02)",
    )
    parser.add_argument(
        "--risk",
        type=float,
        metavar="FRACTION",
        help="the largest fraction of answers that a setting which the server certifies on its "
        "own traffic may change (default: 0.05)",
    )
    parser.add_argument(
        "--no-online-calibration",
        dest="calibrates_online",
        action="store_false",
        default=None,
        help="let auto use only a profile or a fallback",
    )
    parser.add_argument(
        "--state-dir",
        dest="state_directory",
        type=Path,
        metavar="DIRECTORY",
        help="where calibration state and measured savings are kept across restarts "
        "(default: $XDG_STATE_HOME/suffice, or ~/.local/state/suffice)",
    )
    parser.add_argument(
        "--watch",
        type=parse_layers,
        metavar="LAYERS",
        help="the MLP layers whose attribution to the end delimiter's logit is reported, "
        "such as 32,33,34,35, or none "
        "(default: in eager mode the profile's or the last four, and otherwise none)",
    )
    parser.add_argument(
        "--plain",
        action="store_true",
        help="run vLLM without Suffice on the same engine settings, as a baseline",
    )
    parser.set_defaults(run=run_serve_command, takes_vllm_flags=True)


def run_serve_command(args: argparse.Namespace) -> None:
    from suffice_engine.errors import SufficeError
    from suffice_server.configuration import ServerConfig
    from suffice_server.launcher import run_server

    values = {name: value for name in _CONFIG_FLAGS if (value := getattr(args, name)) is not None}
    if args.plain:
        for name, value in values.items():
            if value != _PLAIN_VALUES.get(name):
                raise SufficeError(f"{_CONFIG_FLAGS[name]} has no effect with --plain")
    run_server(None if args.plain else ServerConfig(**values), args.vllm_flags)
