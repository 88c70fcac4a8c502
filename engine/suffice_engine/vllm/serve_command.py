"""Parses the flags of `vllm serve`, and runs it. Call `prepare_vllm` before importing this."""

from argparse import Namespace
from collections.abc import Mapping, Sequence

from vllm import envs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM

from suffice_engine.errors import SufficeError
from suffice_engine.vllm.launch import parse_engine_flags

type EngineClient = AsyncLLM
"""What vLLM's server passes to an endpoint plugin."""


def parse_serve_flags(
    flags: Sequence[str], defaults: Mapping[str, object], uses_probes: bool
) -> Namespace:
    root_parser = FlexibleArgumentParser(prog="suffice")
    parser = ServeSubcommand().subparser_init(root_parser.add_subparsers(dest="subparser"))
    parser.set_defaults(**defaults)
    args = parse_engine_flags(
        parser, lambda: root_parser.parse_args(["serve", *flags]), uses_probes
    )
    if args.grpc or envs.VLLM_USE_RUST_FRONTEND:
        raise SufficeError(
            "--grpc and VLLM_USE_RUST_FRONTEND bypass the Python API server, which Suffice needs"
        )
    return args


def run_serve_command(args: Namespace) -> None:
    command = ServeSubcommand()
    command.validate(args)
    command.cmd(args)
