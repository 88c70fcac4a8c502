"""Parses a request's early-exit settings, and wraps the `send` of its response."""

import json
from copy import copy

from starlette._utils import get_route_path
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from suffice_engine.errors import SufficeError
from suffice_engine.vllm.frontend.request_context import current_request
from suffice_server.apis import EARLY_EXIT_APIS, Api
from suffice_server.keep_alive import KeepAliveSender
from suffice_server.metrics import get_metrics
from suffice_server.request_body import decode_body
from suffice_server.response_writer import EarlyStopWriter, correct_incomplete_event

_APIS_BY_PATH = {api.value: api for api in Api}


class EarlyStopMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        path = get_route_path(scope)
        if path.rstrip("/") == "/metrics":
            get_metrics().refresh_estimates()
        api = _APIS_BY_PATH.get(path) if scope["method"] == "POST" else None
        with KeepAliveSender(send, scope["app"].state.suffice.config.keep_alive_interval) as send:
            if api:
                return await self._handle_generation(api, scope, receive, send)
            if path.startswith(Api.RESPONSES):  # The stream of a background response.
                send = correct_incomplete_event(send)
            await self.app(scope, receive, send)

    async def _handle_generation(
        self, api: Api, scope: Scope, receive: Receive, send: Send
    ) -> None:
        try:
            raw_body = await Request(scope, receive).body()
        except ClientDisconnect:
            return None
        try:
            body = decode_body(raw_body)
            original_fields = {name: copy(value) for name, value in body.items()}
            request = scope["app"].state.suffice.request_parser.parse_request(body, api)
        except SufficeError as error:
            return await _build_error_response(error, api)(scope, receive, send)
        if body != original_fields:
            raw_body = json.dumps(body).encode()
            MutableHeaders(scope=scope)["content-length"] = str(len(raw_body))
        pending_messages = [{"type": "http.request", "body": raw_body}]

        async def replay_body() -> Message:
            return pending_messages.pop() if pending_messages else await receive()

        if request and api in EARLY_EXIT_APIS:
            send = EarlyStopWriter(request, api, send)
        if api is Api.RESPONSES:
            send = correct_incomplete_event(send)
        context_token = current_request.set(request)
        try:
            await self.app(scope, replay_body, send)
        finally:
            current_request.reset(context_token)


def _build_error_response(error: SufficeError, api: Api) -> JSONResponse:
    # A field name from the client may contain a lone surrogate.
    message = str(error).encode(errors="replace").decode()
    param = error.field and error.field.encode(errors="replace").decode()
    detail = {"message": message, "type": "invalid_request_error", "param": param, "code": 400}
    envelope = {"type": "error"} if api is Api.MESSAGES else {}
    return JSONResponse({**envelope, "error": detail}, status_code=400)
