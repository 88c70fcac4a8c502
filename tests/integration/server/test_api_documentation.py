"""The examples and tables of docs/api.md."""

import json
import re

from suffice_client import EarlyStop
from suffice_engine.core.result import Reason
from tests.support.docs import REPOSITORY_ROOT, read_code_blocks
from tests.support.fake_model import Script
from tests.support.http_client import send_chat

PAGE = "docs/api.md"


def test_stop_policy_examples_are_accepted(server):
    (block,) = read_code_blocks(PAGE, "json")
    reports = [send_chat(server, Script(), stop_policy=spec).report for spec in json.loads(block)]
    assert [report["reason"] for report in reports] == ["off", "confident", "shadow"]


def test_client_example_prints_the_answer(server, monkeypatch, capsys):
    (block,) = read_code_blocks(PAGE, "python")
    monkeypatch.setenv("SUFFICE_URL", f"{server.url}/v1")
    exec(block, {})
    assert "\\boxed{42}. policy='auto'" in capsys.readouterr().out


def test_every_reason_and_early_stop_field_is_documented():
    documented_names = set(re.findall(r"`(\w+)`", (REPOSITORY_ROOT / PAGE).read_text()))
    assert {*Reason, *EarlyStop.model_fields} <= documented_names
