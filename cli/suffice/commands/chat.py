"""The `suffice chat` command."""

import argparse
import sys


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("chat", help="chat with a running server")
    parser.add_argument("question", nargs="?", help="send this message and exit")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1", help="default: %(default)s")
    parser.add_argument("--api-key", help="default: $VLLM_API_KEY")
    parser.add_argument("--stop-policy", metavar="POLICY", help="a name, or JSON")
    parser.set_defaults(run=run_chat_command)


def run_chat_command(args: argparse.Namespace) -> None:
    from suffice_client import Suffice
    from suffice_client.terminal import run_chat
    from suffice_engine.policies.registry import parse_policy_spec

    policy = args.stop_policy and parse_policy_spec(args.stop_policy)
    with Suffice(args.url, args.api_key, timeout=None, max_retries=0) as client:
        sys.exit(run_chat(client, policy, args.question))
