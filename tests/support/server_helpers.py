"""Constants and helpers that the tests of the HTTP server share."""

import os
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

import pytest

from suffice_engine.vllm.roles import get_role
from suffice_server.configuration import ServerConfig
from suffice_server.launcher import configure_server
from tests.support.fake_model import Script
from tests.support.fake_server import run_fake_server

ANSWER = Script().answer
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]

streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["unstreamed", "streamed"])


def get_engine_requests(server, role):
    return [entry for entry in server.core.requests if get_role(entry.sampling_params) == role]


def get_last_prompt(server):
    return server.core.tokenizer.decode(server.core.requests[-1].prompt_token_ids)


def parse_server_flags(*flags, **environment):
    """Return the arguments and the environment that `suffice serve` would pass to vLLM."""
    with mock.patch.dict(os.environ, environment):
        return configure_server(ServerConfig(), [*map(str, flags)]), dict(os.environ)


@contextmanager
def cache_fake_servers(checkpoint):
    """Yield a function from a family and flags to a server, which starts on first use."""
    config = ServerConfig(stop_policy="confidence", audit_rate=0)
    with ExitStack() as stack:

        @cache
        def get_server(family, *flags):
            all_flags = ["--enable-scale-out", *flags]  # It enables /inference/v1/generate.
            return stack.enter_context(run_fake_server(checkpoint(family), all_flags, config))

        yield get_server
