"""Sends comments on an idle event stream, so that proxies and clients do not time out."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import Self

from starlette.datastructures import Headers
from starlette.types import Message, Send

_COMMENT = b": keep-alive\n\n"


def is_event_stream(start_message: Message) -> bool:
    content_type = Headers(raw=list(start_message.get("headers", ()))).get("content-type", "")
    return "text/event-stream" in content_type


class KeepAliveSender:
    """An ASGI `send` that runs one task per event stream, and only sets a flag per chunk."""

    def __init__(self, send: Send, interval: float) -> None:
        """`interval` is the longest silence in seconds, or 0 to send no comments."""
        self._send = send
        self._interval = interval
        self._is_idle = False
        self._task: asyncio.Task[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel_task()

    def __call__(self, message: Message) -> Awaitable[None]:
        if message.get("more_body"):
            self._is_idle = self._is_idle and not message.get("body")
        elif message["type"] != "http.response.start":
            self._cancel_task()
        elif self._interval and is_event_stream(message):
            self._task = asyncio.create_task(self._send_comments())
        return self._send(message)

    async def _send_comments(self) -> None:
        """Check three times per interval, so that no silence exceeds two thirds of it."""
        with suppress(OSError):  # The client disconnected.
            while True:
                self._is_idle = True
                await asyncio.sleep(self._interval / 3)
                if self._is_idle:
                    await self._send(
                        {"type": "http.response.body", "body": _COMMENT, "more_body": True}
                    )

    def _cancel_task(self) -> None:
        if self._task:
            self._task.cancel()
