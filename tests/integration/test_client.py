"""The typed client, the terminal chat and the examples."""

import io
import os
import subprocess
import sys

import pytest

from suffice.main import main
from suffice_client import AsyncSuffice, Suffice
from tests.support.docs import REPOSITORY_ROOT
from tests.support.fake_model import Script

ANSWER = Script().answer


def test_client_methods_return_typed_results(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-openai")
    with Suffice(f"{server.url}/v1") as client:
        reply = client.chat("Hi", {"name": "agreement", "trace": True}, max_tokens=2000)
        deltas = list(client.stream("Hi", "agreement"))
        assert client.policies().default == {"name": "confidence"}
        assert "agreement" in [row.policy for row in client.savings().data]
        assert client.openai.api_key == "none"
    assert (reply.content, reply.early_stop.trace[-1].answer) == (ANSWER, "42")
    assert "".join(delta.reasoning for delta in deltas) == reply.reasoning
    assert deltas[-1].early_stop.stopped


async def test_async_client_methods_return_typed_results(server):
    async with AsyncSuffice(f"{server.url}/v1") as client:
        assert (await client.chat("Hi")).early_stop.stopped
        assert "".join([delta.content async for delta in client.stream("Hi")]) == ANSWER
        assert "threshold" in (await client.policies()).data[3].settings_schema["properties"]
        assert (await client.savings()).audit_rate == 0


def test_client_and_cli_parser_do_not_import_torch_or_vllm():
    code = "import sys, suffice_client, suffice.main as m; m.build_parser(); print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "openai" in module_names
    assert not {"torch", "vllm", "numpy", "fastapi"} & set(module_names)


def test_terminal_chat_separates_answer_from_reasoning_and_reports_errors(
    server, capsys, monkeypatch
):
    monkeypatch.setattr("sys.stdin", io.StringIO(str(Script(answer="It is\x1b[2J 42."))))
    with pytest.raises(SystemExit, match="0"):
        main(["chat", "--url", f"{server.url}/v1"])
    stdout, stderr = capsys.readouterr()
    assert stdout == "It is[2J 42.\n"
    assert "surely 42" in stderr and "confidence: stopped" in stderr
    with pytest.raises(SystemExit, match="1"):
        main(["chat", "Hi", "--url", f"{server.url}/v1", "--stop-policy", "nope"])
    assert "unknown policy" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["curl.sh", "openai_sdk.py", "typed_client.py"])
def test_example_stops_early(server, name):
    command = [
        "sh" if name.endswith(".sh") else sys.executable,
        REPOSITORY_ROOT / "examples" / name,
    ]
    stdout = subprocess.check_output(
        command, text=True, env=os.environ | {"SUFFICE_URL": f"{server.url}/v1"}
    )
    assert "boxed{42}" in stdout
    assert "stopped:true" in "".join(
        character for character in stdout.lower() if character not in "'\" "
    )
