"""The driver's Backend on vLLM's AsyncLLM."""

import copy
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm import SamplingParams, envs
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from suffice_engine.circuit.statement import (
    ATTRIBUTION_KEY,
    PROBE_LOGPROB_COUNT,
    PROBE_STATEMENT,
    Statement,
)
from suffice_engine.core.reasoning_format import TokenizerAdapter
from suffice_engine.core.scanner import Phase, Scanner
from suffice_engine.vllm.circuit_flags import get_watched_layers
from suffice_engine.vllm.frontend.engine_stream import EngineStream
from suffice_engine.vllm.frontend.stop_strings import StopStringMatcher, create_detokenizer
from suffice_engine.vllm.patches.output_collector import check_output_collector
from suffice_engine.vllm.roles import CHOICE_KEY, ROLE_KEY, SHARED_LENGTH_KEY, Role

_MAX_BAD_WORDS = envs.VLLM_MAX_NUM_BAD_WORDS // 2 - 2  # vLLM may count each word twice.


class VllmBackend:
    """An AsyncLLM and the state that all choices on it share."""

    def __init__(self, llm: AsyncLLM, tokenizer_adapter: TokenizerAdapter) -> None:
        check_output_collector()
        self.llm = llm
        self.tokenizer_adapter = tokenizer_adapter
        self.streams: dict[str, EngineStream] = {}
        """Open engine requests, by request id."""
        self.running_choice_count = 0
        self.is_draining = False
        max_logprobs = llm.model_config.max_logprobs
        self.probe_logprob_count = (
            PROBE_LOGPROB_COUNT if max_logprobs < 0 else min(max_logprobs, PROBE_LOGPROB_COUNT)
        )
        self.watched_layer_count = len(get_watched_layers(llm.vllm_config))

    def create_scanner(
        self, phase: Phase, finds_points: bool = False, prefill_text: str = ""
    ) -> Scanner:
        adapter = self.tokenizer_adapter
        return Scanner(adapter.delimiters, adapter.token_texts, phase, finds_points, prefill_text)


@dataclass
class ChoiceGenerator:
    """Creates the engine requests of one choice."""

    backend: VllmBackend
    prompt: Mapping[str, Any]
    """vLLM's rendered input. Its copies keep the cache salt and multimodal data."""
    params: SamplingParams
    """The client's sampling parameters, with `n` set to 1."""
    request_id: str = "offline"
    options: Mapping[str, Any] = field(default_factory=dict)
    """Other arguments of `AsyncLLM.generate`, such as the adapter and the priority."""
    inline: Statement | None = None
    requests_attributions: bool = False
    stop_string_phase: Phase = Phase.ANSWERING
    """The initial phase for matching stop strings. ANSWERING matches them from the first token."""
    on_stream_closed: Callable[[EngineStream], None] | None = None
    streams: list[EngineStream] = field(default_factory=list)
    """The REASONING and ANSWER requests, in order."""
    recomputed_token_count: int = 0
    fork_recomputed_token_count: int = 0
    """Includes the answers of audits."""
    _choice_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def create_reasoning_stream(self, prefix: Sequence[int]) -> EngineStream:
        params = self._copy_params(len(prefix))
        if self.inline:
            params.extra_args |= self.inline.extra_args()
        # Attributions replace log-probabilities, under ids that cannot be detokenized.
        if self.requests_attributions and params.num_logprobs is None and not params.detokenize:
            self._request_attributions(params)
        return self._create_stream(Role.REASONING, prefix, (), params)

    def create_answer_stream(
        self,
        prefix: Sequence[int],
        forced_tokens: Sequence[int],
        min_tokens: int = 0,
        is_audit: bool = False,
    ) -> EngineStream:
        params = self._create_answer_params(len(prefix) + len(forced_tokens))
        params.min_tokens = max(params.min_tokens, min_tokens)
        role = Role.AUDIT if is_audit else Role.ANSWER
        return self._create_stream(role, prefix, forced_tokens, params)

    def create_draft_stream(
        self, prefix: Sequence[int], forced_tokens: Sequence[int], max_tokens: int
    ) -> EngineStream:
        params = self._create_answer_params(len(prefix) + len(forced_tokens))
        params.max_tokens = min(params.max_tokens, max_tokens)
        if params.logprobs != -1:  # -1 requests the whole vocabulary.
            params.logprobs = max(params.logprobs or 0, self.backend.probe_logprob_count)
        params.detokenize = self.params.logprobs is not None
        return self._create_stream(Role.DRAFT, prefix, forced_tokens, params)

    def _create_answer_params(self, prefix_length: int) -> SamplingParams:
        params = self._copy_params(prefix_length)
        delimiters = self.backend.tokenizer_adapter.delimiters
        if not delimiters.is_harmony and len(params.bad_words) < _MAX_BAD_WORDS:
            bad_words = [*params.bad_words, delimiters.start, delimiters.end]
            params.bad_words = list(dict.fromkeys(bad_words))
        params.prompt_logprobs = params.prompt_logprob_token_ids = None
        params.prompt_logprob_start = None
        params.skip_reading_prefix_cache = False
        return params

    def create_probe_stream(
        self,
        prefix: Sequence[int],
        prompt_tokens: Sequence[int],
        max_tokens: int,
        stop_tokens: Sequence[int],
        forces_statement: bool,
    ) -> EngineStream:
        params = SamplingParams(
            temperature=0,
            max_tokens=max_tokens,
            stop_token_ids=list(stop_tokens),
            logprobs=self.backend.probe_logprob_count,
            extra_args=PROBE_STATEMENT.extra_args() if forces_statement else {},
            detokenize=False,
            watermarking=False,
            skip_clone=True,
        )
        if forces_statement:
            self._request_attributions(params)
        return self._create_stream(Role.PROBE, prefix, prompt_tokens, params)

    def record_closed_stream(self, stream: EngineStream) -> None:
        if stream.role is not Role.REASONING and stream.first_output is not None:
            self.fork_recomputed_token_count += stream.recomputed_token_count
            if stream.role is not Role.AUDIT:
                self.recomputed_token_count += stream.recomputed_token_count
            if self.on_stream_closed:
                self.on_stream_closed(stream)

    def _request_attributions(self, params: SamplingParams) -> None:
        if self.backend.watched_layer_count:
            params.logprobs = self.backend.probe_logprob_count + self.backend.watched_layer_count
            params.extra_args[ATTRIBUTION_KEY] = True

    def _copy_params(self, prefix_length: int) -> SamplingParams:
        """Return the engine's parameters for the output after `prefix_length` tokens."""
        params = copy.copy(self.params)
        params.structured_outputs = copy.deepcopy(params.structured_outputs)  # vLLM modifies it.
        params.skip_clone = True
        params.max_tokens -= prefix_length
        params.min_tokens = max(0, params.min_tokens - prefix_length)
        params.stop, params.output_text_buffer_length = [], 0
        params.detokenize = params.logprobs is not None or params.prompt_logprobs is not None
        params.extra_args = dict(params.extra_args or ())
        return params

    def _create_stream(
        self,
        role: Role,
        prefix: Sequence[int],
        forced_tokens: Sequence[int],
        params: SamplingParams,
    ) -> EngineStream:
        prompt, prompt_tokens = self.prompt, self.prompt["prompt_token_ids"]
        shared_length = 0 if role is Role.REASONING else len(prompt_tokens) + len(prefix)
        params.output_kind = RequestOutputKind.DELTA
        params.extra_args |= {
            ROLE_KEY: role.value,
            CHOICE_KEY: self._choice_id,
            SHARED_LENGTH_KEY: shared_length,
        }
        if prefix or forced_tokens:
            prompt = {**prompt, "prompt_token_ids": [*prompt_tokens, *prefix, *forced_tokens]}
            prompt.pop("prompt", None)
        matcher = None
        if self.params.stop and role is not Role.PROBE:
            matcher = StopStringMatcher(
                create_detokenizer(self.backend.llm.renderer.tokenizer, self.params, prompt_tokens),
                self.backend.create_scanner(self.stop_string_phase),
                [*prefix, *forced_tokens],
                self.params.min_tokens,
            )
        stream = EngineStream(self, role, prompt, params, shared_length, matcher)
        if role in (Role.REASONING, Role.ANSWER):
            self.streams.append(stream)
        return stream
