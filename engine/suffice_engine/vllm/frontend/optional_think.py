"""A reasoning parser for models that generate `<think>` themselves, and so may skip reasoning.

vLLM's Qwen3 parser returns an entire unstreamed response as reasoning unless `enable_thinking` is
false, but templates have other switches, such as `/no_think`. The server also wraps this parser
in PhaseAwareParser, which `--plain` does not.
"""

from collections.abc import Sequence
from typing import Any

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.reasoning import ReasoningParserManager

from suffice_engine.vllm.frontend.model_families import OPTIONAL_THINK_PARSER

_Qwen3Parser = ReasoningParserManager.get_reasoning_parser("qwen3")


class OptionalThinkParser(_Qwen3Parser):  # type: ignore[misc,valid-type]
    _has_reasoning = False

    def extract_reasoning(
        self, model_output: str, request: object
    ) -> tuple[str | None, str | None]:
        starts_with_delimiter = model_output.lstrip().startswith(self.reasoning_start_str)
        self._has_reasoning = starts_with_delimiter or self.reasoning_end_str in model_output
        if self._has_reasoning:
            return super().extract_reasoning(model_output, request)
        return None, model_output

    def extract_reasoning_streaming(self, *args: Any, **kwargs: Any) -> DeltaMessage | None:
        self._has_reasoning = True
        return super().extract_reasoning_streaming(*args, **kwargs)

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        return super().count_reasoning_tokens(token_ids) if self._has_reasoning else 0


ReasoningParserManager.register_module(OPTIONAL_THINK_PARSER, module=OptionalThinkParser)
