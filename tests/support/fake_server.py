"""Runs vLLM's real HTTP server and the plugin over FakeEngineCore, in a thread."""

import asyncio
import os
import socket
import threading
import time
from contextlib import contextmanager
from unittest import mock

import httpx
import uvicorn

from suffice_server.configuration import ServerConfig
from suffice_server.launcher import configure_server


@contextmanager
def use_fake_core():
    from vllm.platforms import CpuArchEnum, current_platform
    from vllm.v1.engine.core_client import EngineCoreClient

    from tests.support.fake_core import FakeEngineCore

    # No kernel runs here, and on x86 newer releases refuse to configure without triton-cpu.
    architecture_patch = mock.patch.object(
        type(current_platform), "get_cpu_architecture", lambda *_: CpuArchEnum.ARM
    )
    with (
        architecture_patch,
        mock.patch.object(EngineCoreClient, "make_async_mp_client", FakeEngineCore),
    ):
        yield


async def build_fake_app(model_directory, flags=(), config=None):
    """Return the app and its AsyncLLM."""
    config = config or ServerConfig(audit_rate=0)
    with mock.patch.dict(os.environ):
        args = configure_server(
            config,
            [str(model_directory), "--served-model-name", "m", "--max-model-len", "262144", *flags],
        )
        from vllm import AsyncEngineArgs
        from vllm.entrypoints.launchers.api_server.app_state import init_app_state
        from vllm.entrypoints.launchers.app import build_app
        from vllm.reasoning import ReasoningParserManager
        from vllm.v1.engine.async_llm import AsyncLLM

        if args.reasoning_parser_plugin:
            ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
        with use_fake_core():
            llm = AsyncLLM.from_engine_args(AsyncEngineArgs.from_cli_args(args))
        app = build_app(args, ("generate",), llm.model_config)
        await init_app_state(llm, app.state, args, ("generate",))
    return app, llm


class FakeServer:
    def __init__(self, url, app, llm, loop):
        self.url, self.app, self.llm, self.loop = url, app, llm, loop
        self.core = llm.engine_core
        self.http = httpx.Client(base_url=url, timeout=60)

    def wait_until(self, condition):
        deadline = time.monotonic() + 10
        while not condition():
            assert time.monotonic() < deadline, "timed out after 10 seconds"
            time.sleep(0.005)

    def wait_until_idle(self):
        """Fail if any engine request or EngineStream remains."""
        backend, states = (
            self.app.state.suffice.engine.backend,
            self.llm.output_processor.request_states,
        )
        self.wait_until(lambda: not (self.core.running or states or (backend and backend.streams)))


async def cancel_remaining_tasks():
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=5)


@contextmanager
def run_fake_server(*args, **kwargs):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        app, llm = asyncio.run_coroutine_threadsafe(build_fake_app(*args, **kwargs), loop).result()
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="error"))
        app.state.server = mock.Mock()  # vLLM would stop it when the engine dies.
        serve_future = asyncio.run_coroutine_threadsafe(server.serve([listener]), loop)
        fake_server = FakeServer(f"http://127.0.0.1:{listener.getsockname()[1]}", app, llm, loop)
        try:
            yield fake_server
        finally:
            fake_server.http.close()
            server.should_exit = True
            serve_future.result(30)
            llm.shutdown()
    finally:
        asyncio.run_coroutine_threadsafe(cancel_remaining_tasks(), loop).result(30)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
