"""Edits responses as they are sent. Stream chunks are not parsed until the last ones."""

import json
from collections.abc import Awaitable
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

from suffice_engine.vllm.frontend.api_request import ApiRequestContext
from suffice_server.apis import Api
from suffice_server.keep_alive import is_event_stream
from suffice_server.protocol import build_early_stop

_DATA_PREFIX = b"data: {"
_FINISH_REASON_PREFIX = b'"finish_reason":"'
_COMPLETED_EVENT_PREFIX = b"event: response.completed\ndata: "


def correct_incomplete_event(send: Send) -> Send:
    """Wrap `send` to end a truncated Responses stream with `response.incomplete`.

    vLLM 0.32 always ends it with `response.completed`.
    """

    def send_corrected(message: Message) -> Awaitable[None]:
        body = message.get("body", b"")
        if body[: len(_COMPLETED_EVENT_PREFIX)] == _COMPLETED_EVENT_PREFIX:
            event = json.loads(body.removeprefix(_COMPLETED_EVENT_PREFIX))
            if event["response"]["status"] == "incomplete":
                data = _encode_json(event | {"type": "response.incomplete"})
                message = {**message, "body": b"event: response.incomplete\ndata: %b\n\n" % data}
        return send(message)

    return send_corrected


class EarlyStopWriter:
    """An ASGI `send` that adds `early_stop` to a successful response."""

    def __init__(self, request: ApiRequestContext, api: Api, send: Send) -> None:
        self._request = request
        self._has_choices = api in (Api.CHAT, Api.COMPLETIONS)
        self._send = send
        self._start_message: Message | None = None
        self._is_streamed = False
        self._buffered_chunks: list[bytes] = []

    async def __call__(self, message: Message) -> None:
        if self._is_streamed:
            await self._send_stream_chunk(message)
        elif self._start_message:
            await self._send_json_body(message, self._start_message)
        elif message["type"] != "http.response.start" or message["status"] != 200:
            await self._send(message)
        elif is_event_stream(message):
            self._is_streamed = True
            await self._send(message)
        else:
            self._start_message = message

    async def _send_json_body(self, message: Message, start_message: Message) -> None:
        self._buffered_chunks.append(message.get("body", b""))
        if message.get("more_body"):
            return
        response = json.loads(b"".join(self._buffered_chunks))
        if isinstance(response, dict):
            if len(response.get("choices", ())) > 1:
                self._annotate_choices(response)
            else:
                self._annotate_object(response)
        body = _encode_json(response)
        MutableHeaders(scope=start_message)["content-length"] = str(len(body))
        await self._send(start_message)
        await self._send({**message, "body": body})

    async def _send_stream_chunk(self, message: Message) -> None:
        request, body, chunks = self._request, message.get("body", b""), self._buffered_chunks
        if self._has_choices and len(request.results) > 1:
            if _FINISH_REASON_PREFIX in body:
                message = {**message, "body": self._annotate_last_event(body, per_choice=True)}
        elif not request.running_choice_count and (request.results or request.bypass_reason):
            # Generation has ended. The remaining events are buffered until the last is known.
            chunks.append(body)
            if message.get("more_body"):
                return
            message = {**message, "body": self._annotate_last_event(b"".join(chunks))}
        elif chunks:  # A built-in tool ran, and another turn has started.
            message = {**message, "body": b"".join([*chunks, body])}
            chunks.clear()
        await self._send(message)

    def _annotate_last_event(self, events: bytes, per_choice: bool = False) -> bytes:
        # Newlines inside JSON are escaped, so this cannot match in generated text.
        start = (b"\n" + events).rfind(b"\n" + _DATA_PREFIX)
        if start < 0:
            return events
        start += len(_DATA_PREFIX) - 1
        end = events.index(b"\n", start)
        event = json.loads(events[start:end])
        if per_choice:
            self._annotate_choices(event)
        elif "error" not in event:
            self._annotate_object(event.get("response", event))
        return events[:start] + _encode_json(event) + events[end:]

    def _annotate_choices(self, response: dict[str, Any]) -> None:
        for choice in response.get("choices", ()):
            self._annotate_object(choice, choice["index"])

    def _annotate_object(self, target: dict[str, Any], choice_index: int = -1) -> None:
        early_stop = build_early_stop(self._request, choice_index)
        target["early_stop"] = early_stop.model_dump(exclude_defaults=True)


def _encode_json(value: object) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")
