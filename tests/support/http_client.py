"""Sends requests to a server, and parses streamed and unstreamed responses into a Reply."""

import json
from collections import defaultdict
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from tests.support.fake_model import EOS, TURN

CHAT_PATH = "/v1/chat/completions"
RESPONSES_PATH = "/v1/responses"
MESSAGES_PATH = "/v1/messages"
COMPLETIONS_PATH = "/v1/completions"
BATCH_PATH = "/v1/chat/completions/batch"
INVOCATIONS_PATH = "/invocations"
TOKENS_PATH = "/inference/v1/generate"
CONVERSATION_PATHS = [CHAT_PATH, RESPONSES_PATH, MESSAGES_PATH]


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    arguments: str = ""
    finish: str | None = None
    logprobs: list = field(default_factory=list)
    usage: dict | None = None
    report: dict | None = field(default=None, compare=False)


def build_request(prompt, **fields):
    return {"model": "m", "messages": [{"role": "user", "content": str(prompt)}], **fields}


def parse_events(response):
    assert response.status_code == 200, response.text
    lines = response.text.split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def request_choices(server, prompt, stream=False, **fields):
    if stream:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    response = server.http.post(CHAT_PATH, json=build_request(prompt, **fields))
    assert response.status_code == 200, response.text
    parts = parse_events(response) if stream else [response.json()]
    replies = defaultdict(Reply)
    for choice in (choice for part in parts for choice in part["choices"]):
        reply, message = replies[choice["index"]], choice["delta" if stream else "message"]
        reply.reasoning += message.get("reasoning") or ""
        reply.content += message.get("content") or ""
        for call in message.get("tool_calls") or ():
            reply.arguments += call["function"].get("arguments") or ""
        reply.logprobs += (choice.get("logprobs") or {}).get("content") or []
        reply.finish = choice["finish_reason"] or reply.finish
        reply.report = choice.get("early_stop") or parts[-1].get("early_stop")
        usage = parts[-1]["usage"]
        reply.usage = {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
    return [replies[index] for index in range(len(replies))]


def send_chat(server, prompt, stream=False, **fields):
    (reply,) = request_choices(server, prompt, stream, **fields)
    return reply


def build_api_request(path, prompt, prefill=None, **fields):
    """Return the body that sends `prompt`, and the assistant text `prefill`, to route `path`."""
    messages = [{"role": "user", "content": str(prompt)}]
    if path == COMPLETIONS_PATH:
        text = f"<|im_start|>user\n{prompt}{EOS}\n{TURN}{prefill or ''}"
        return {"model": "m", "prompt": text, "max_tokens": 4000, **fields}
    if path == RESPONSES_PATH:
        if prefill:
            content = [{"type": "output_text", "text": prefill, "annotations": []}]
            item = {"type": "message", "id": "1", "role": "assistant", "status": "in_progress"}
            messages.append(item | {"content": content})
        return {"model": "m", "input": messages, **fields}
    if prefill:
        messages.append({"role": "assistant", "content": prefill})
    if path == MESSAGES_PATH:
        return {"model": "m", "messages": messages, "max_tokens": 4000, **fields}
    if prefill:
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    return {"model": "m", "messages": [messages] if path == BATCH_PATH else messages, **fields}


def send_conversation(server, path, prompt, stream=False, prefill=None, **fields):
    """Return a Reply with `reasoning`, `content` and `report`, from any route that has messages."""
    body = build_api_request(
        path, prompt, prefill, **fields, **({"stream": True} if stream else {})
    )
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    parts = parse_events(response) if stream else [response.json()]
    final_part = parts[-1].get("response", parts[-1])
    reply = Reply(report=final_part.get("early_stop"))
    for part in parts:
        for reasoning, content in _extract_texts(path, part, stream):
            reply.reasoning += reasoning or ""
            reply.content += content or ""
    if path == RESPONSES_PATH and stream:  # The last event repeats the streamed output.
        texts = _extract_texts(path, final_part, stream=False)
        assert "".join(content or "" for _, content in texts) == reply.content
    return reply


def _extract_texts(path, part, stream):
    """Return the (reasoning, content) pairs in `part`, a response body or a stream event."""
    if path == MESSAGES_PATH:
        blocks = [part.get("delta", {})] if stream else part["content"]
        return [(block.get("thinking"), block.get("text")) for block in blocks]
    if path == RESPONSES_PATH:
        if stream:
            texts = [
                {part["type"].removeprefix("response.").removesuffix(".delta"): part.get("delta")}
            ]
        else:
            blocks = (block for item in part["output"] for block in item["content"])
            texts = [{block["type"]: block["text"]} for block in blocks]
        return [(text.get("reasoning_text"), text.get("output_text")) for text in texts]
    messages = (choice["delta" if stream else "message"] for choice in part["choices"])
    return [(message.get("reasoning"), message.get("content")) for message in messages]


def assert_rejected(server, path, body, field):
    """Assert that `body` gets a 400 that names `field`, and return the error message."""
    response = server.http.post(path, json=body)
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    assert error["param"] == field
    assert field.partition(".")[0] in error["message"]
    return error["message"]


def read_metric(server, name, **labels):
    """Return the sum of the samples named `name` that have `labels`."""
    text = server.http.get("/metrics", follow_redirects=True).text
    samples = (
        sample for family in text_string_to_metric_families(text) for sample in family.samples
    )
    return sum(
        sample.value
        for sample in samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )
