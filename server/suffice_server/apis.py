"""The generating routes of vLLM's server."""

from enum import StrEnum


class Api(StrEnum):
    CHAT = "/v1/chat/completions"
    RESPONSES = "/v1/responses"
    MESSAGES = "/v1/messages"
    COMPLETIONS = "/v1/completions"
    BATCH = "/v1/chat/completions/batch"
    INVOCATIONS = "/invocations"
    TOKENS = "/inference/v1/generate"


EARLY_EXIT_APIS = (Api.CHAT, Api.RESPONSES, Api.MESSAGES, Api.COMPLETIONS)
"""The routes that accept `stop_policy` and return `early_stop`."""
