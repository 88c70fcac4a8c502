"""vLLM's engine without its HTTP server, configured as `suffice serve` configures it.

Call `prepare_vllm` before importing this module.
"""

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm import AsyncEngineArgs, SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.reasoning import ReasoningParserManager
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.sampling_params import StructuredOutputsParams
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM

from suffice_engine.calibration.profile import get_profiled_layers
from suffice_engine.circuit.statement import Statement
from suffice_engine.errors import SufficeError
from suffice_engine.runtime.backend import Backend
from suffice_engine.vllm.circuit_flags import add_circuit_flags, get_circuit_unsupported_reason
from suffice_engine.vllm.frontend.generation import ChoiceGenerator, VllmBackend
from suffice_engine.vllm.frontend.model_detection import load_tokenizer_adapter
from suffice_engine.vllm.identity import compute_fingerprint, identify_model
from suffice_engine.vllm.launch import parse_engine_flags


@dataclass(frozen=True)
class RenderedRequest:
    prompt_tokens: list[int]
    grammar: StructuredOutputsParams | None


class _SingleShutdownLLM(AsyncLLM):
    """AsyncLLM's finalizer repeats the shutdown, which fails while the interpreter exits."""

    _is_shut_down = False

    def shutdown(self, timeout: float | None = None) -> None:
        if not self._is_shut_down:
            self._is_shut_down = True
            super().shutdown(timeout)


class OfflineEngine:
    def __init__(self, model: str, flags: Sequence[str], adapter_path: str | None) -> None:
        parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(prog="suffice"))
        arguments = ["--model", model, *(["--enable-lora"] if adapter_path else []), *flags]
        args = parse_engine_flags(parser, lambda: parser.parse_args(arguments))
        if not args.reasoning_parser:
            raise SufficeError(
                f"no reasoning delimiters were detected for {model}; set --reasoning-parser"
            )
        add_circuit_flags(args, None, get_profiled_layers(model))
        if args.reasoning_parser_plugin:
            ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
        try:
            llm = self._llm = _SingleShutdownLLM.from_engine_args(
                AsyncEngineArgs.from_cli_args(args)
            )
        except Exception as error:  # vLLM raises many types for an invalid configuration.
            raise SufficeError(f"the engine failed to start: {error}") from None
        try:
            tokenizer_adapter = load_tokenizer_adapter(llm.vllm_config, llm.renderer.tokenizer)
            if tokenizer_adapter is None:
                raise SufficeError(
                    f"the reasoning parser {args.reasoning_parser} defines no delimiters"
                )
            self.tokenizer_adapter = tokenizer_adapter
            self.max_model_length: int = llm.model_config.max_model_len
            self.circuit_unsupported_reason = get_circuit_unsupported_reason(llm.vllm_config)
            self.identity = identify_model(llm.vllm_config)
            self._backend = VllmBackend(llm, tokenizer_adapter)
            self._renderer = _create_renderer(llm)
            self._request_options: dict[str, Any] = {}
            if adapter_path:
                self._request_options["lora_request"] = LoRARequest("adapter", 1, adapter_path)
                fingerprint = compute_fingerprint(adapter_path)
                self.identity = self.identity.model_copy(update={"adapter": fingerprint})
        except BaseException:
            self.close()
            raise

    def set_harmony_date(self, prompt_date: str) -> None:
        """Set the date in gpt-oss prompts, which vLLM renders without a chat template."""
        if self._renderer.use_harmony:
            os.environ["VLLM_SYSTEM_START_DATE"] = prompt_date

    async def render_request(self, body: Mapping[str, Any]) -> RenderedRequest:
        """Render the chat request `body` as the server does. Raise ValueError if it is invalid."""
        try:
            request = ChatCompletionRequest(**body)
            result = await self._renderer.render_chat(request)
        except VLLMValidationError as error:
            raise ValueError(str(error)) from None
        if not isinstance(result, tuple):
            raise ValueError(result.error.message)
        _, (engine_input,) = result
        prompt_tokens = list(engine_input["prompt_token_ids"])
        return RenderedRequest(prompt_tokens, request.extract_structured_outputs())

    def create_backend(
        self,
        request: RenderedRequest,
        sampling_parameters: Mapping[str, Any],
        inline: Statement | None = None,
    ) -> Backend:
        """Return the backend of one choice. `sampling_parameters` are fields of SamplingParams."""
        params = SamplingParams(
            **sampling_parameters, detokenize=False, structured_outputs=request.grammar
        )
        prompt = tokens_input(request.prompt_tokens)
        return ChoiceGenerator(
            self._backend, prompt, params, options=self._request_options, inline=inline
        )

    def close(self) -> None:
        self._llm.shutdown()


def _create_renderer(llm: AsyncLLM) -> OnlineRenderer:
    # vLLM 0.32 requires the template arguments. 0.36 reads them from `llm.renderer`.
    template_arguments = {"chat_template": None, "chat_template_content_format": "auto"}
    if "chat_template" not in inspect.signature(OnlineRenderer).parameters:
        template_arguments = {}
    return OnlineRenderer(
        llm.model_config,
        llm.renderer,
        request_logger=None,
        enable_auto_tools=True,
        **template_arguments,
    )
