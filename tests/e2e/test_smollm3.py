"""End to end on real vLLM with SmolLM3-3B. The requests are sent together, to share a batch."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anthropic
import openai
import pytest

from tests.support.docs import read_code_blocks
from tests.support.fake_model import TURN
from tests.support.http_client import read_metric
from tests.support.real_server import launch_real_server
from tests.support.smollm3 import MODEL, PRODUCT_MESSAGES, SHORT_BUDGET

pytestmark = pytest.mark.real

QUESTION = "A baker makes 14 trays of 12 rolls and sells all but 23. How many rolls did she sell?"
QUESTION_MESSAGES = [{"role": "user", "content": QUESTION}]
# Unless the prompt asks for JSON, a model can generate a schema's optional whitespace forever.
JSON_MESSAGES = [{"role": "user", "content": f'{QUESTION} Reply in JSON, with the key "sold".'}]
SCHEMA = {
    "type": "object",
    "properties": {"sold": {"type": "integer"}},
    "required": ["sold"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "record_sale", "parameters": SCHEMA}}
PREFILL_CHUNK_TOKENS = 256
PERIOD_NEWLINES_TOKEN = 382
SLOW_REQUESTS = (
    "readme",
    "loop",
    "prefill",
    "stop_token",
    "choices",
    "responses",
    "messages",
    "completions",
)


def run_readme_examples(url):
    """Run the README's Python against `url`, and return its output."""
    code = "\n".join(read_code_blocks("README.md", "python"))
    code = code.replace("http://127.0.0.1:8000", url).replace(MODEL, "m")
    return subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.fixture(scope="module")
def batch(pytestconfig):
    tool_flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    flags = ["--max-num-batched-tokens", str(PREFILL_CHUNK_TOKENS), *tool_flags]
    with launch_real_server(MODEL, *flags) as server, ThreadPoolExecutor(32) as pool:
        options = {"api_key": "-", "timeout": 900, "max_retries": 0}
        client = openai.OpenAI(base_url=f"{server.url}/v1", **options)
        anthropic_client = anthropic.Anthropic(base_url=server.url, **options)

        def send_chat(messages=QUESTION_MESSAGES, **fields):
            fields = {"temperature": 0, "max_tokens": 1500, **fields}
            result = client.chat.completions.create(model="m", messages=messages, **fields)
            return list(result) if fields.get("stream") else result

        def continue_reasoning(prefill, **fields):
            messages = [*PRODUCT_MESSAGES, {"role": "assistant", "content": f"<think>\n{prefill}"}]
            fields |= {"continue_final_message": True, "add_generation_prompt": False}
            return send_chat(messages, extra_body=fields)

        json_schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
        requests = {
            "readme": lambda: run_readme_examples(server.url),
            "streamed": lambda: send_chat(stream=True, extra_body={"stop_policy": {"trace": True}}),
            "budget": lambda: send_chat(PRODUCT_MESSAGES, extra_body={"thinking_token_budget": 20}),
            "prefill": lambda: continue_reasoning("Let us go over it", thinking_token_budget=20),
            "loop": lambda: continue_reasoning("I must check again. " * 12 + "I"),
            "schema": lambda: send_chat(
                JSON_MESSAGES, response_format=json_schema, extra_body=SHORT_BUDGET
            ),
            "draft": lambda: send_chat(
                [{"role": "user", "content": 'What is 20*23? Reply in JSON, with the key "sold".'}],
                response_format=json_schema,
                extra_body={"stop_policy": {"name": "draft", "threshold": 0.9, "trace": True}},
            ),
            "tool": lambda: send_chat(
                tools=[TOOL], tool_choice="required", extra_body=SHORT_BUDGET
            ),
            "choices": lambda: send_chat(
                PRODUCT_MESSAGES,
                n=2,
                temperature=0.7,
                top_p=1,
                logprobs=True,
                max_tokens=400,
                stop=["23"],
                extra_body=SHORT_BUDGET,
            ),
            "stop_token": lambda: send_chat(
                PRODUCT_MESSAGES, extra_body={"stop_token_ids": [PERIOD_NEWLINES_TOKEN]}
            ),
            "no_think": lambda: send_chat(
                [{"role": "system", "content": "/no_think"}, *PRODUCT_MESSAGES], max_tokens=12
            ),
            "seeded": lambda: send_chat(
                [{"role": "user", "content": "one " * (PREFILL_CHUNK_TOKENS + 16)}],
                seed=1,
                temperature=0.7,
                max_tokens=3,
            ),
            "responses": lambda: client.responses.create(
                model="m",
                input=PRODUCT_MESSAGES,
                temperature=0,
                max_output_tokens=400,
                extra_body=SHORT_BUDGET,
            ),
            "messages": lambda: anthropic_client.messages.create(
                model="m",
                messages=PRODUCT_MESSAGES,
                max_tokens=400,
                extra_body={**SHORT_BUDGET, "temperature": 0},
            ),
            "completions": lambda: client.completions.create(
                model="m",
                prompt=f"<|im_start|>user\nWhat is 20*23?<|im_end|>\n{TURN}<think>\n",
                temperature=0,
                max_tokens=400,
                extra_body=SHORT_BUDGET,
            ),
        }
        has_slow_tests = "not slow" not in pytestconfig.getoption("markexpr")
        futures = {
            name: pool.submit(send)
            for name, send in requests.items()
            if has_slow_tests or name not in SLOW_REQUESTS
        }
        yield SimpleNamespace(
            server=server, send_chat=send_chat, get_result=lambda name: futures[name].result()
        )


@pytest.mark.slow
def test_readme_examples_stop_early_and_answer(batch):
    output = batch.get_result("readme")
    assert "145" in output and "'stopped': True, 'reason': 'confident'" in output
    baseline_output, _, suffice_output = output.partition("\noff: ")[2].partition("\nauto: ")
    assert baseline_output == "None" and "460" in suffice_output


def test_auto_stops_a_streamed_response_with_the_correct_answer(batch):
    chunks = batch.get_result("streamed")
    content = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    report = chunks[-1].early_stop
    assert (report["policy"], report["stopped"], report["reason"]) == ("auto", True, "confident")
    assert report["trace"][-1]["answer"] == "145"
    assert "145" in content and "think>" not in content


def test_reasoning_token_count_matches_usage(batch):
    completion = batch.get_result("budget")
    expected_count = completion.usage.completion_tokens_details.reasoning_tokens
    assert completion.early_stop["reasoning_tokens"] == expected_count


def test_probe_recomputes_at_most_one_partial_block(batch):
    report = batch.get_result("streamed")[-1].early_stop
    assert report["recomputed_tokens"] <= 32 * (report["probes"] + 1)
    assert read_metric(batch.server, "suffice_probe_seconds_count") >= report["probes"] > 0
    assert read_metric(batch.server, "suffice_probe_cache_misses_total") == 0


@pytest.mark.parametrize(
    ("name", "reason", "max_reasoning_tokens"),
    [
        ("budget", "budget", 100),
        pytest.param("prefill", "budget", 100, marks=pytest.mark.slow),
        pytest.param("loop", "loop", 500, marks=pytest.mark.slow),
    ],
)
def test_limit_ends_in_the_correct_answer(batch, name, reason, max_reasoning_tokens):
    completion = batch.get_result(name)
    content = completion.choices[0].message.content
    assert completion.early_stop["reason"] == reason
    assert 0 < completion.early_stop["reasoning_tokens"] <= max_reasoning_tokens
    assert "460" in content and "<|im_start|>" not in content


@pytest.mark.slow
def test_stop_token_inside_reasoning_is_followed_by_an_answer(batch):
    completion = batch.get_result("stop_token")
    assert completion.early_stop["reason"] == "early_eos"
    assert completion.choices[0].message.content.strip()


def assert_matches_schema(text):
    ((name, value),) = json.loads(text).items()
    assert name == "sold" and value == int(value)


def test_schema_applies_after_a_stop(batch):
    completion = batch.get_result("schema")
    assert completion.early_stop["stopped"]
    assert_matches_schema(completion.choices[0].message.content)


def test_confirmed_draft_is_the_answer(batch):
    completion = batch.get_result("draft")
    *rejected_drafts, accepted_draft = completion.early_stop["draft_trace"]
    assert rejected_drafts[-1]["rejection"] == "unconfirmed" and accepted_draft["accepted"]
    assert completion.choices[0].message.content == accepted_draft["text"]
    assert json.loads(accepted_draft["text"]) == {"sold": 460}


def test_required_tool_call_follows_a_stop(batch):
    completion = batch.get_result("tool")
    assert completion.early_stop["stopped"]
    assert_matches_schema(completion.choices[0].message.tool_calls[0].function.arguments)


@pytest.mark.slow
def test_choices_keep_logprobs_and_stop_strings_after_a_stop(batch):
    completion = batch.get_result("choices")
    logprob_count = sum(len(choice.logprobs.content) for choice in completion.choices)
    assert logprob_count == completion.usage.completion_tokens
    for choice in completion.choices:
        assert choice.early_stop["stopped"]
        assert "23" in choice.message.reasoning and "23" not in choice.message.content


def test_reply_without_reasoning_is_content(batch):
    message = batch.get_result("no_think").choices[0].message
    assert message.content and not message.reasoning


def test_engine_survives_a_seeded_request_with_chunked_prefill(batch):
    assert batch.get_result("seeded").usage.completion_tokens == 3
    assert batch.server.http.get("/health").status_code == 200


@pytest.mark.slow
def test_responses_messages_and_completions_stop_early(batch):
    response, message, completion = map(batch.get_result, ("responses", "messages", "completions"))
    assert all(result.early_stop["stopped"] for result in (response, message, completion))
    assert "460" in response.output_text
    assert "460" in message.content[-1].text
    assert "460" in completion.choices[0].text.partition("</think>")[2]


@pytest.mark.slow
@pytest.mark.parametrize("policy_name", ["circuit", "inline"])
def test_circuit_policy_stops_early(batch, policy_name):
    completion = batch.send_chat(extra_body={"stop_policy": {"name": policy_name, "trace": True}})
    report = completion.early_stop
    assert (report["stopped"], report["reason"]) == (True, "circuit")
    assert "145" in completion.choices[0].message.content
    if policy_name == "circuit":
        last_probe = report["trace"][-1]
        assert len(last_probe["circuit"]) == 4
        assert sum(last_probe["circuit"].values()) > last_probe["margin"] >= 3
