"""The playground, clients and monitoring on SmolLM3-3B, run concurrently to share a batch."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from playwright.sync_api import expect

from suffice_client import Suffice
from tests.support.docs import REPOSITORY_ROOT
from tests.support.http_client import send_chat
from tests.support.prometheus import run_prometheus
from tests.support.real_server import launch_real_server

pytestmark = [pytest.mark.real, pytest.mark.slow]

EXAMPLES_DIRECTORY = REPOSITORY_ROOT / "examples"
CHAT_ARGUMENTS = "chat 'What is 17 * 23?' --stop-policy confidence"
CLIENT_COMMANDS = (
    ["sh", EXAMPLES_DIRECTORY / "curl.sh"],
    [sys.executable, EXAMPLES_DIRECTORY / "openai_sdk.py"],
    [sys.executable, EXAMPLES_DIRECTORY / "typed_client.py"],
    ["sh", "-c", f'{sys.executable} -m suffice {CHAT_ARGUMENTS} --url "$SUFFICE_URL"'],
)
SAMPLING_FLAGS = (
    "--override-generation-config",
    '{"top_p": 1.0, "top_k": 20, "max_new_tokens": 800}',
)
"""On a CPU, top-p would sort the vocabulary for the whole batch at every step."""


def test_playground_clients_savings_and_dashboard_agree_on_one_server(page, tmp_path):
    def request_product(number, shadow=False):
        question = f"What is {number} times 11? Give only the result, in \\boxed{{}}."
        policy = {"risk": 0.1, "shadow": shadow}
        return send_chat(server, question, stop_policy=policy, thinking_token_budget=320)

    def run_command(command):
        environment = os.environ | {"SUFFICE_URL": f"{server.url}/v1"}
        return subprocess.check_output(command, text=True, env=environment)

    flags = (*SAMPLING_FLAGS, "--state-dir", str(tmp_path / "state"))
    with (
        launch_real_server("HuggingFaceTB/SmolLM3-3B", *flags, audit_rate=0.9) as server,
        run_prometheus(server, tmp_path, "5s", "1h") as find_empty_queries,
        Suffice(f"{server.url}/v1") as client,
        ThreadPoolExecutor(64) as pool,
    ):
        page.goto(f"{server.url}/playground")
        panels = page.locator("section")
        for index, policy in enumerate(("circuit", "inline")):
            panels.nth(index).locator(".policy select").select_option(policy)
        page.click("#go")
        shadow_replies = pool.map(partial(request_product, shadow=True), range(92, 98))
        client_outputs, replies = (
            pool.map(run_command, CLIENT_COMMANDS),
            list(pool.map(request_product, range(12, 54))),
        )

        def get_savings(mode="live"):
            rows = client.savings().data
            return next(row for row in rows if (row.policy, row.mode) == ("auto", mode))

        while get_savings().answer_change_rate is None and len(replies) < 80:
            replies += pool.map(request_product, range(12 + len(replies), 22 + len(replies)))

        expect(page.locator("#status")).to_contain_text("inline took", timeout=1_800_000)
        page.screenshot(path=tmp_path / "playground.png", full_page=True)
        assert all("145" in text for text in panels.locator(".answer").all_inner_texts())
        assert "stopped (circuit)" in panels.nth(1).locator(".figures").inner_text()
        assert panels.get_by_label("the circuit at each new line").count() == 2
        assert panels.nth(0).get_by_label("the circuit after each stated answer").count() == 1
        assert all("391" in text for text in client_outputs)

        savings, reports = get_savings(), [reply.report for reply in replies]
        assert savings.audits == sum("would_stop_at" in report for report in reports) >= 30
        assert savings.stops == sum(report["reason"] == "confident" for report in reports)
        overhead = sum(report["probe_tokens"] + report["discarded_tokens"] for report in reports)
        assert savings.overhead_tokens == overhead
        # Nine stops in ten were audited, which costs more than the rest saved.
        assert savings.net_tokens_saved.value < 0
        assert savings.answer_change_rate.value < 0.2

        reports = [reply.report for reply in shadow_replies]
        assert all(report["reason"] != "confident" for report in reports)
        savings, decision_count = (
            get_savings("shadow"),
            sum("would_stop_at" in report for report in reports),
        )
        assert savings.stops == decision_count >= savings.audits > 0
        assert savings.net_tokens_saved is None and savings.note
        time.sleep(10)
        assert not find_empty_queries()
