"""The properties of the served model that request validation depends on."""

from dataclasses import dataclass

from vllm.v1.engine.async_llm import AsyncLLM

from suffice_engine.calibration.profile import ModelIdentity
from suffice_engine.core.reasoning_format import TokenizerAdapter
from suffice_engine.vllm.circuit_flags import get_circuit_unsupported_reason
from suffice_engine.vllm.frontend.chat_template import ChatTemplate
from suffice_engine.vllm.identity import identify_model


@dataclass(frozen=True)
class ServedModel:
    identity: ModelIdentity
    template: ChatTemplate
    has_delimiters: bool
    is_harmony: bool
    has_native_budget: bool
    """Whether vLLM itself can enforce `thinking_token_budget`."""
    circuit_unsupported_reason: str | None

    @classmethod
    def from_engine(
        cls, llm: AsyncLLM, adapter: TokenizerAdapter | None, template_flag: str | None
    ) -> "ServedModel":
        config, tokenizer = llm.vllm_config, llm.renderer.tokenizer
        is_harmony = adapter is not None and adapter.delimiters.is_harmony
        if is_harmony:  # vLLM renders these prompts without the template.
            template = ChatTemplate(tokenizer, None)
        else:
            template = ChatTemplate.from_tokenizer(tokenizer, template_flag)
        return cls(
            identify_model(config),
            template,
            has_delimiters=adapter is not None,
            is_harmony=is_harmony,
            has_native_budget=bool(config.reasoning_config and config.reasoning_config.enabled),
            circuit_unsupported_reason=get_circuit_unsupported_reason(config),
        )
