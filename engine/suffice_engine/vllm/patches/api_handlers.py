"""Replaces the attributes of vLLM's API handlers that render prompts and parse output."""

from typing import Any

from starlette.datastructures import State
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.inputs import EngineInput
from vllm.renderers.chat_utils import ConversationMessage
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.tokenizers import TokenizerLike

from suffice_engine.core.prompt_state import detect_prompt_state
from suffice_engine.core.reasoning_format import TokenizerAdapter
from suffice_engine.core.scanner import Phase
from suffice_engine.vllm.frontend.api_request import get_api_request
from suffice_engine.vllm.frontend.chat_template import ChatTemplate
from suffice_engine.vllm.frontend.phase_parser import ParsedRequest, create_phase_aware_parser
from suffice_engine.vllm.patches.base import check_attribute, replace_attribute

_PARSER_ATTRIBUTES = {
    "openai_serving_chat": "parser_cls",
    "openai_serving_chat_batch": "parser_cls",
    "anthropic_serving_messages": "parser_cls",
    "openai_serving_responses": "parser",
}
_REASONING_STAYS_OFF_NOTE = (
    "this model's chat template keeps reasoning off with the messages or tools of this request"
)


def patch_output_parsers(state: State, adapter: TokenizerAdapter, tokenizer: TokenizerLike) -> None:
    """Make the parsers of the handlers in `state`, vLLM's application state, phase-aware."""
    for handler_name, attribute in _PARSER_ATTRIBUTES.items():
        handler = getattr(state, handler_name)
        check_attribute(handler, attribute)
        parser_class = getattr(handler, attribute)
        check_attribute(parser_class(tokenizer), "_reasoning_parser")
        replacement = create_phase_aware_parser(parser_class, tokenizer, adapter)
        replace_attribute(handler, attribute, replacement)


def patch_chat_rendering(
    renderer: OnlineRenderer, adapter: TokenizerAdapter, template: ChatTemplate
) -> None:
    """Close the reasoning block in the prompt if the template ignored a request to disable it, and
    add a note if it ignored a request to enable it.
    """
    check_attribute(renderer, "preprocess_chat", ["request"])
    preprocess_chat, delimiters = renderer.preprocess_chat, adapter.delimiters
    has_switch = template.has_switch
    closing_text = delimiters.end + (delimiters.answer_prefix or "\n\n")

    def get_closing_tokens(prompt: list[int], is_prefill: bool) -> list[int]:
        phase = detect_prompt_state(prompt, adapter).phase
        if phase is Phase.REASONING:
            return [*adapter.encode(f"\n{closing_text}")]
        if phase is Phase.WAITING and not (has_switch or is_prefill):
            return [*adapter.encode(delimiters.start), *adapter.encode(f"\n\n{closing_text}")]
        return []

    async def preprocess_and_close_reasoning(
        request: ParsedRequest, *args: Any, **kwargs: Any
    ) -> tuple[list[ConversationMessage], list[EngineInput]]:
        conversation, engine_inputs = await preprocess_chat(request, *args, **kwargs)
        context = get_api_request()
        is_prefill = bool(conversation) and conversation[-1]["role"] == "assistant"
        for engine_input in engine_inputs:
            if context is None or engine_input["type"] not in ("token", "multimodal"):
                continue
            prompt = engine_input["prompt_token_ids"]
            if context.disables_reasoning:
                closing_tokens = get_closing_tokens(prompt, is_prefill)
                engine_input["prompt_token_ids"] = [*prompt, *closing_tokens]
            elif (
                (request.chat_template_kwargs or {}).get("thinking")
                and not is_prefill
                and detect_prompt_state(prompt, adapter).phase is Phase.ANSWERING
            ):
                context.note = _REASONING_STAYS_OFF_NOTE
        return conversation, engine_inputs

    replace_attribute(renderer, "preprocess_chat", preprocess_and_close_reasoning)


def patch_message_conversion(handler: AnthropicServingMessages) -> None:
    """Continue a final assistant message and hide reasoning, which vLLM omits on /v1/messages."""
    check_attribute(handler, "to_chat_completion_request", ["anthropic_request"])
    convert_request = handler.to_chat_completion_request

    def convert_with_prefill(
        anthropic_request: AnthropicMessagesRequest, **kwargs: Any
    ) -> ChatCompletionRequest:
        request = convert_request(anthropic_request, **kwargs)
        message = request.messages[-1] if request.messages else {}
        has_text = message.get("content") and not message.get("tool_calls")
        if has_text and message["role"] == "assistant":
            request.continue_final_message, request.add_generation_prompt = True, False
        if (context := get_api_request()) and context.hides_reasoning:
            request.include_reasoning = False
        return request

    replace_attribute(handler, "to_chat_completion_request", convert_with_prefill)
