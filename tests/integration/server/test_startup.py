"""The checks and flags of `suffice serve`, up to the point where vLLM would load the model."""

import os
import shlex
import socket
from unittest import mock

import pytest

from suffice.main import main
from suffice_server.configuration import ServerConfig
from tests.support.docs import read_code_blocks


@pytest.fixture
def run_serve_command():
    """Return the mock that replaces vLLM's serve command."""
    target = "suffice_engine.vllm.serve_command.run_serve_command"
    with mock.patch.dict(os.environ), mock.patch(target) as replacement:
        yield replacement


@pytest.fixture
def serve(checkpoint, run_serve_command):
    def run_cli(*flags, model=None):
        main(["serve", str(model or checkpoint()), "--port", "0", *flags])
        return run_serve_command.call_args.args[0]

    return run_cli


def test_documented_limit_flags_reach_the_server_process(checkpoint, run_serve_command):
    (command,) = read_code_blocks("docs/serving.md", "sh")
    _, *arguments = shlex.split(command.replace("$MODEL", str(checkpoint())))
    with mock.patch("suffice_server.launcher.check_port_available"):
        main(arguments)
    run_serve_command.assert_called_once()
    config = ServerConfig.from_environment()
    assert (config.max_reasoning_tokens, config.max_probe_ratio) == (4096, 0.25)
    assert config.allowed_policy_names == ["auto", "budget"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-reasoning-tokens=-1", "--max-reasoning-tokens must be at least 0"),
        ("--max-probe-ratio nan", "--max-probe-ratio must be finite"),
        ("--audit-rate 2", "--audit-rate must be from 0 to 1"),
        ("--allowed-policies auto,fast", "unknown policy 'fast'"),
        ("--allowed-policies off", "must include the default policy, 'auto'"),
        ("--sse-keep-alive-interval=-1", "--sse-keep-alive-interval must be at least 0"),
        ("--plain --max-reasoning-tokens 0", "--max-reasoning-tokens has no effect with --plain"),
        ("--plain --max-probe-ratio 1", "--max-probe-ratio has no effect"),
        ("--plain --allowed-policies off", "--allowed-policies has no effect"),
        ("--plain --stop-policy auto", "--stop-policy has no effect"),
        ("--plain --profile p.json", "--profile has no effect"),
        ("--plain --audit-rate 0.5", "--audit-rate has no effect"),
        ("--plain --watch 1", "--watch has no effect"),
    ],
)
def test_invalid_flags_are_rejected(serve, flags, message):
    with pytest.raises(SystemExit, match=message):
        serve(*flags.split())


def test_reasoning_limit_is_rejected_without_a_reasoning_parser(serve, checkpoint):
    with pytest.raises(SystemExit, match="--max-reasoning-tokens needs a reasoning parser"):
        serve("--max-reasoning-tokens", "9", model=checkpoint("plain"))


def test_plain_uses_the_given_scheduler_or_that_of_vllm(serve):
    assert (
        serve("--plain", "--scheduler-cls", "custom.Scheduler").scheduler_cls == "custom.Scheduler"
    )
    assert serve("--plain", "--audit-rate", "0").scheduler_cls is None


def test_port_in_use_is_named_before_the_model_loads(serve, run_serve_command):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(SystemExit, match=f"--port {port}: .*already in use"):
            serve("--port", str(port))
    run_serve_command.assert_not_called()


def test_unreachable_hub_is_named_without_retries(serve, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    download = mock.Mock(side_effect=AssertionError("the download started"))
    monkeypatch.setattr("suffice_engine.vllm.frontend.model_detection.get_config", download)
    with socket.socket() as closed_socket:  # It is bound but does not listen.
        closed_socket.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed_socket.getsockname()[1]}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
        with pytest.raises(SystemExit, match=f"test/uncached .* hub at {endpoint} is unreachable"):
            serve(model="test/uncached")
