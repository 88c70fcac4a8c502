"""Replaces AsyncLLM.generate, and routes each request to the state machine or to vLLM."""

import copy
import logging
import random
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from vllm import RequestOutput, SamplingParams
from vllm.config import VllmConfig
from vllm.v1.engine.async_llm import AsyncLLM

from suffice_engine.core.drafts import infer_prompt_format
from suffice_engine.core.limits import DEFAULT_MAX_PROBE_RATIO
from suffice_engine.core.prompt_state import PromptState, detect_prompt_state
from suffice_engine.core.result import ChoiceResult, Outcome, Reason
from suffice_engine.core.scanner import Phase
from suffice_engine.core.state_machine import ChoiceConfig, ChoiceStateMachine
from suffice_engine.errors import SufficeError
from suffice_engine.online.calibrator import OnlineCalibrator
from suffice_engine.policies.auto import Auto
from suffice_engine.policies.base import Plan, create_plan
from suffice_engine.policies.off import Off
from suffice_engine.vllm.frontend.bypass import get_bypass_reason, get_no_probe_reason
from suffice_engine.vllm.frontend.choice_runner import ChoiceRunner, compute_sample_key
from suffice_engine.vllm.frontend.engine_stream import EngineStream
from suffice_engine.vllm.frontend.generation import ChoiceGenerator, VllmBackend
from suffice_engine.vllm.frontend.model_detection import (
    does_tool_call_end_reasoning,
    load_tokenizer_adapter,
)
from suffice_engine.vllm.frontend.request_context import (
    RequestContext,
    UsageObserver,
    current_request,
)
from suffice_engine.vllm.patches.async_llm import install_patches, replace_generate
from suffice_engine.vllm.roles import RESERVED_KEY_PREFIX

logger = logging.getLogger("vllm.suffice")  # A child of vLLM's logger shares its handlers.


@dataclass
class EarlyExitConfig:
    """Operator settings that no request can override."""

    audit_rate: float = 0.0
    max_reasoning_tokens: int | None = None
    max_probe_ratio: float = DEFAULT_MAX_PROBE_RATIO


class EarlyExitEngine:
    def __init__(
        self,
        llm: AsyncLLM,
        config: EarlyExitConfig,
        observer: UsageObserver,
        calibrator: OnlineCalibrator | None = None,
    ) -> None:
        self.config = config
        self.calibrator = calibrator
        self._observer = observer
        self.backend: VllmBackend | None = None
        """None if the model has no reasoning delimiters."""
        tokenizer = llm.renderer.tokenizer
        if tokenizer_adapter := load_tokenizer_adapter(llm.vllm_config, tokenizer):
            _check_engine_config(llm.vllm_config)
            self.backend = VllmBackend(llm, tokenizer_adapter)
            self._tool_call_ends_reasoning = does_tool_call_end_reasoning(
                llm.vllm_config, tokenizer, tokenizer_adapter
            )
            install_patches(self.backend)
        elif config.max_reasoning_tokens is not None:
            raise SufficeError(
                "--max-reasoning-tokens needs reasoning delimiters, and the model has none: "
                "set --reasoning-parser"
            )
        self._generate_unmodified = replace_generate(llm, self.generate)

    def generate(
        self, prompt: Any, sampling_params: SamplingParams, request_id: str, **options: Any
    ) -> AsyncGenerator[RequestOutput]:
        params, request = sampling_params, current_request.get()
        if params.extra_args:  # Clients can set any key through `vllm_xargs`.
            for key in [key for key in params.extra_args if key.startswith(RESERVED_KEY_PREFIX)]:
                del params.extra_args[key]
        has_operator_limit = self.config.max_reasoning_tokens is not None
        if request is None and has_operator_limit and isinstance(prompt, Mapping):
            request = RequestContext(Off(), Plan(Off()))
        if request is None or request.bypass_reason:
            return self._generate_unmodified(prompt, params, request_id, **options)
        if request.reasoning_budget is not None:
            params.thinking_token_budget = request.reasoning_budget

        backend, phase, reason = self.backend, Phase.ANSWERING, Reason.NO_DELIMITERS
        if backend:
            prompt_tokens = prompt.get("prompt_token_ids") or ()
            prompt_state = detect_prompt_state(prompt_tokens, backend.tokenizer_adapter)
            phase = prompt_state.phase
            if phase is Phase.REASONING and options.get("reasoning_ended"):
                # vLLM sets this for `include_reasoning: false`. The grammar would then apply
                # inside the open block, and the parser would hide the whole reply.
                options["reasoning_ended"] = False
            if isinstance(request.policy, Off) and not has_operator_limit:
                reason = Reason.OFF
            elif bypass_reason := get_bypass_reason(backend, prompt, params, options, phase):
                reason = bypass_reason
            else:
                generator = ChoiceGenerator(backend, prompt, params, request_id, options)
                return self._generate_with_policy(request, generator, prompt_state)
        if phase is Phase.ANSWERING and backend:
            params.thinking_token_budget = None
        elif has_operator_limit and params.max_tokens != 1:
            params.thinking_token_budget = self._apply_operator_limit(params.thinking_token_budget)
        outputs = self._generate_unmodified(prompt, params, request_id, **options)
        first_index = request.start_choices(params.n)
        indices = range(first_index, first_index + params.n)
        return self._count_passthrough_tokens(request, indices, outputs, phase, reason)

    def _generate_with_policy(
        self, request: RequestContext, template: ChoiceGenerator, prompt_state: PromptState
    ) -> AsyncGenerator[RequestOutput]:
        """`template` has the client's parameters, and is copied for each choice."""
        backend, params, policy = template.backend, template.params, request.policy
        has_tools, is_off = request.policy_context.has_tools, isinstance(policy, Off)
        # By now every API's grammar field has been converted to `structured_outputs`.
        has_grammar = bool(params.structured_outputs)
        prompt_tokens = template.prompt["prompt_token_ids"]
        answer_format = infer_prompt_format(
            prompt_tokens, backend.tokenizer_adapter, has_grammar, has_tools
        )
        context = replace(
            request.policy_context, has_grammar=has_grammar, answer_format=answer_format
        )
        request.plan = create_plan(policy, context)
        no_probe_reason = get_no_probe_reason(backend, template.prompt, has_tools)
        allows_drafts = no_probe_reason is None and _supports_drafts(backend, params)
        calibration = None
        may_stop = no_probe_reason is None and prompt_state.phase is not Phase.ANSWERING
        if self.calibrator and may_stop and isinstance(policy, Auto) and policy.risk is None:
            tracker = self.calibrator.get_tracker(context, request.workload_digest)
            request.plan = self.calibrator.get_plan(tracker, policy, request.plan)
            # A request that forbids forks would count as evidence that they change nothing.
            if allows_drafts and not params.min_tokens:
                calibration = partial(self.calibrator.finish_response, tracker, prompt_tokens)
        # Under `off` and `shadow` the output is vLLM's, so vLLM also enforces the client's budget.
        is_transparent = is_off or policy.shadow
        budget = self._apply_operator_limit(
            None if is_transparent else params.thinking_token_budget
        )
        if budget is not None:
            budget = max(0, budget - prompt_state.reasoning_token_count)
        config = ChoiceConfig(
            request.plan.policy,
            is_shadow=request.plan.is_shadow,
            reasoning_budget=budget,
            max_tokens=params.max_tokens,
            min_tokens=params.min_tokens,
            ensures_answer=not (
                is_transparent or params.ignore_eos or params.min_tokens >= params.max_tokens
            ),
            allows_probes=no_probe_reason is None,
            allows_drafts=allows_drafts,
            answer_format=answer_format,
            max_probe_ratio=self.config.max_probe_ratio,
            allows_forced_answer=not (
                params.structured_outputs or params.min_tokens or params.ignore_eos or params.stop
            ),
            has_tools=has_tools,
            tool_call_ends_reasoning=has_tools and self._tool_call_ends_reasoning,
        )

        def count_tokens(text: str) -> int:
            return len(backend.tokenizer_adapter.encode(text))

        machines, generators = [], []
        for index in range(params.n):
            choice_params = copy.copy(params)
            choice_params.n = 1
            choice_params.seed = None if params.seed is None else params.seed + index
            if not is_transparent:
                choice_params.thinking_token_budget = None
            generator = ChoiceGenerator(
                backend,
                template.prompt,
                choice_params,
                template.request_id,
                template.options,
                inline=request.plan.inline_statement,
                requests_attributions=policy.trace and not is_off,
                stop_string_phase=Phase.ANSWERING if is_transparent else prompt_state.phase,
                on_stream_closed=self._record_child_request,
            )
            is_audited = policy.is_auditable and self._should_audit(generator)
            scanner = backend.create_scanner(
                prompt_state.phase, finds_points=True, prefill_text=prompt_state.prefill_text
            )
            machines.append(
                ChoiceStateMachine(replace(config, is_audited=is_audited), scanner, count_tokens)
            )
            generators.append(generator)
        reason = Reason.OFF if is_off else no_probe_reason
        runner = ChoiceRunner(
            request, self._observer, reason, request.start_choices(params.n), calibration
        )
        return runner.generate(machines, generators)

    async def _count_passthrough_tokens(
        self,
        request: RequestContext,
        indices: range,
        outputs: AsyncGenerator[RequestOutput],
        phase: Phase,
        reason: Reason,
    ) -> AsyncGenerator[RequestOutput]:
        """Yield vLLM's outputs unchanged, and record each choice when it ends or is aborted."""
        scanners = [self.backend and self.backend.create_scanner(phase) for _ in indices]
        token_counts = [0] * len(indices)

        def finish_choice(index: int, outcome: Outcome, reason: Reason) -> None:
            scanner = scanners[index]
            reasoning_count = scanner.reasoning_token_count if scanner else 0
            result = ChoiceResult(
                outcome,
                reason,
                reasoning_token_count=reasoning_count,
                answer_token_count=token_counts[index] - reasoning_count,
            )
            request.finish_choice(indices[index], result)
            self._observer.record_choice(request, result)

        try:
            async with aclosing(outputs):
                async for output in outputs:
                    for completion in output.outputs:
                        token_counts[completion.index] += len(completion.token_ids)
                        if scanner := scanners[completion.index]:
                            scanner.scan(completion.token_ids)
                        if completion.finish_reason:
                            finish_choice(completion.index, Outcome.PASSED_THROUGH, reason)
                    yield output
        finally:
            for index, result_index in enumerate(indices):
                if request.results[result_index] is None:
                    finish_choice(index, Outcome.ABORTED, Reason.ABORTED)

    def _apply_operator_limit(self, budget: int | None) -> int | None:
        limits = (budget, self.config.max_reasoning_tokens)
        return min((limit for limit in limits if limit is not None), default=None)

    def _should_audit(self, generator: ChoiceGenerator) -> bool:
        """Draw at `audit_rate`. A seeded request gets the same draw every time."""
        is_seeded = generator.params.seed is not None
        secret = self.calibrator and self.calibrator.secret
        rng = random.Random(f"{secret}{compute_sample_key(generator)}") if is_seeded else random
        return rng.random() < self.config.audit_rate

    def _record_child_request(self, stream: EngineStream) -> None:
        seconds = time.monotonic() - stream.start_time
        self._observer.record_child_request(stream.role, seconds, stream.is_cache_miss)


def _supports_drafts(backend: VllmBackend, params: SamplingParams) -> bool:
    """A draft needs the model's unprocessed top log-probabilities, and must be able to end."""
    has_raw_logprobs = backend.llm.model_config.logprobs_mode == "raw_logprobs"
    has_top_logprobs = backend.probe_logprob_count > 0 and not params.logprob_token_ids
    return has_raw_logprobs and has_top_logprobs and not params.ignore_eos


def _check_engine_config(config: VllmConfig) -> None:
    if "logits" in config.model_config.logprobs_mode:
        raise SufficeError("probes need probabilities, but --logprobs-mode returns logits")
    if not config.cache_config.enable_prefix_caching:
        logger.warning("Suffice: prefix caching is off, so each probe recomputes its prefix.")
    if config.scheduler_config.max_num_seqs < 2:
        logger.warning("Suffice: with --max-num-seqs 1, probes wait for reasoning to end.")
