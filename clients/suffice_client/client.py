"""Chat completions with a stop policy, on the OpenAI SDK."""

import os
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, Self

from openai import AsyncOpenAI, OpenAI
from openai.types.chat import ChatCompletionMessageParam

from suffice_client.types import Calibration, Delta, Policies, Reply, Savings

DEFAULT_BASE_URL = "http://127.0.0.1:8000/v1"

Prompt = str | Sequence[ChatCompletionMessageParam]
StopPolicy = str | Mapping[str, Any] | None


def _resolve_api_key(api_key: str | None) -> str:
    """Never return None, with which the SDK would send OPENAI_API_KEY to this server."""
    return api_key or os.environ.get("VLLM_API_KEY") or "none"


def _build_arguments(
    prompt: Prompt, stop_policy: StopPolicy, options: dict[str, Any]
) -> dict[str, Any]:
    if options.get("n", 1) != 1:
        raise ValueError("a Reply holds one choice; for n > 1 call the SDK through `.openai`")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    policy_field = {} if stop_policy is None else {"stop_policy": stop_policy}
    extra_body = {**options.get("extra_body", {}), **policy_field}
    # Without a model name, vLLM uses the served model.
    return {"model": None, **options, "messages": messages, "extra_body": extra_body}


class Suffice:
    """A synchronous client. `options` go to the SDK's constructor, or in a method to `create`."""

    def __init__(
        self, base_url: str = DEFAULT_BASE_URL, api_key: str | None = None, **options: Any
    ) -> None:
        self.openai = OpenAI(base_url=base_url, api_key=_resolve_api_key(api_key), **options)

    def chat(self, prompt: Prompt, stop_policy: StopPolicy = None, **options: Any) -> Reply:
        arguments = _build_arguments(prompt, stop_policy, options)
        return Reply.from_completion(self.openai.chat.completions.create(**arguments))

    def stream(
        self, prompt: Prompt, stop_policy: StopPolicy = None, **options: Any
    ) -> Iterator[Delta]:
        arguments = _build_arguments(prompt, stop_policy, options)
        with self.openai.chat.completions.create(**arguments, stream=True) as chunks:
            yield from map(Delta.from_chunk, chunks)

    def policies(self) -> Policies:
        return Policies.model_validate(self.openai.get("/stop_policies", cast_to=object))

    def savings(self) -> Savings:
        return Savings.model_validate(self.openai.get("/savings", cast_to=object))

    def calibration(self) -> Calibration:
        return Calibration.model_validate(self.openai.get("/calibration", cast_to=object))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.openai.close()


class AsyncSuffice:
    """The asynchronous version of `Suffice`."""

    def __init__(
        self, base_url: str = DEFAULT_BASE_URL, api_key: str | None = None, **options: Any
    ) -> None:
        self.openai = AsyncOpenAI(base_url=base_url, api_key=_resolve_api_key(api_key), **options)

    async def chat(self, prompt: Prompt, stop_policy: StopPolicy = None, **options: Any) -> Reply:
        arguments = _build_arguments(prompt, stop_policy, options)
        return Reply.from_completion(await self.openai.chat.completions.create(**arguments))

    async def stream(
        self, prompt: Prompt, stop_policy: StopPolicy = None, **options: Any
    ) -> AsyncIterator[Delta]:
        arguments = _build_arguments(prompt, stop_policy, options)
        async with await self.openai.chat.completions.create(**arguments, stream=True) as chunks:
            async for chunk in chunks:
                yield Delta.from_chunk(chunk)

    async def policies(self) -> Policies:
        return Policies.model_validate(await self.openai.get("/stop_policies", cast_to=object))

    async def savings(self) -> Savings:
        return Savings.model_validate(await self.openai.get("/savings", cast_to=object))

    async def calibration(self) -> Calibration:
        return Calibration.model_validate(await self.openai.get("/calibration", cast_to=object))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.openai.close()
