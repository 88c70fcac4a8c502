"""Runs `vllm serve` with the Suffice plugin and defaults."""

import os
import socket
from argparse import Namespace
from collections.abc import Sequence
from importlib.metadata import entry_points

from suffice_engine.calibration.profile import get_profiled_layers
from suffice_engine.errors import SufficeError
from suffice_engine.vllm.launch import prepare_vllm
from suffice_server.configuration import ServerConfig

PLUGIN_NAME = "suffice"
_ENDPOINT_GROUP = "vllm.endpoint_plugins"


def run_server(config: ServerConfig | None, flags: Sequence[str]) -> None:
    """Serve until interrupted. If `config` is None, run vLLM without the plugin."""
    args = configure_server(config, flags)
    from suffice_engine.vllm.serve_command import run_serve_command

    if not (args.uds or args.headless):
        check_port_available(args.host or "", args.port)
    run_serve_command(args)


def configure_server(config: ServerConfig | None, flags: Sequence[str]) -> Namespace:
    """Set the environment variables, and return the arguments for vLLM's server."""
    if not flags:
        raise SufficeError("MODEL is required: suffice serve MODEL")
    defaults: dict[str, object] = {"host": "127.0.0.1"}
    if config:
        config.check_values()
        os.environ["VLLM_PLUGINS"] = ",".join(list_enabled_plugins(os.environ.get("VLLM_PLUGINS")))
        defaults["sse_keep_alive_interval"] = config.keep_alive_interval
    prepare_vllm()
    from suffice_engine.vllm.circuit_flags import add_circuit_flags
    from suffice_engine.vllm.serve_command import parse_serve_flags

    check_plugin()
    args = parse_serve_flags(flags, defaults, uses_probes=config is not None)
    if config is None:
        return args
    if config.max_reasoning_tokens is not None and not args.reasoning_parser:
        raise SufficeError(
            f"--max-reasoning-tokens needs a reasoning parser, and none was detected for "
            f"{args.model}: set --reasoning-parser"
        )
    add_circuit_flags(args, config.watch, get_profiled_layers(args.model, config.profiles))
    # The middleware sends the comments. vLLM's covers two routes, and creates a task per token.
    interval, args.sse_keep_alive_interval = args.sse_keep_alive_interval, 0
    if interval < 0:
        raise SufficeError(f"--sse-keep-alive-interval must be at least 0, not {interval}")
    config.model_copy(update={"keep_alive_interval": interval}).export_to_environment()
    return args


def list_enabled_plugins(current_value: str | None) -> list[str]:
    """Return the names for VLLM_PLUGINS, whose `current_value` is None if it is unset.

    Setting it disables every plugin not named, so those that load by default are included.
    """
    if current_value is not None:
        names = [name for name in current_value.split(",") if name and name != PLUGIN_NAME]
    else:
        installed = entry_points()
        groups = {group for group in installed.groups if group.startswith("vllm.")}
        entries = (installed.select(group=group) for group in groups - {_ENDPOINT_GROUP})
        names = sorted({name for group_entries in entries for name in group_entries.names})
    return [*names, PLUGIN_NAME]


def check_plugin() -> None:
    """Raise SufficeError if the plugin cannot load. vLLM would log that and serve without it."""
    entries = entry_points(group=_ENDPOINT_GROUP, name=PLUGIN_NAME)
    if not entries:
        raise SufficeError("the vLLM plugin is not registered: install the package with pip")
    try:
        entries[PLUGIN_NAME].load()()
    except Exception as error:
        raise SufficeError(f"the vLLM plugin did not load: {error!r}") from error


def check_port_available(host: str, port: int) -> None:
    """Raise SufficeError if the address cannot be bound. vLLM's error does not name it."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((host, port))
        except (OSError, OverflowError) as error:
            raise SufficeError(f"cannot listen on --host {host} --port {port}: {error}") from None
