"""Replaces vLLM's engine core process. AsyncLLM and the layers above it are real."""

import asyncio
import random
import time
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.metrics.stats import PrefillStats
from vllm.v1.outputs import LogprobsLists

from suffice_engine.core.reasoning_format import HARMONY_DELIMITERS, ReasoningDelimiters
from suffice_engine.vllm.roles import Role, get_role
from tests.support.fake_model import EOS, THINK_DELIMITERS, Script, generate_fake_tokens

BLOCK_SIZE = 32
_KNOWN_DELIMITERS = (
    ReasoningDelimiters("[THINK]", "[/THINK]"),
    HARMONY_DELIMITERS,
    THINK_DELIMITERS,
)


def build_output_batch(steps):
    """vLLM 0.32 sends logprobs with each output, and 0.36 with the batch."""
    batch = EngineCoreOutputs(outputs=[output for output, _ in steps], timestamp=time.monotonic())
    rows = [pair for _, pairs in steps for pair in pairs]
    offsets = [0, *accumulate(len(pairs) for _, pairs in steps)]
    # vLLM expects a column for each requested alternative, so the sampled token is repeated.
    tokens, values = (np.array([[row[column]] * 21 for row in rows]) for column in (0, 1))
    logprobs = LogprobsLists(tokens, values, np.ones(len(rows), dtype=int), offsets)
    if hasattr(batch, "packed_logprobs"):
        batch.packed_logprobs = logprobs
    else:
        for index, (output, pairs) in enumerate(steps):
            output.new_logprobs = logprobs.slice_request(index, len(pairs)) if pairs else None
    return batch


class FakeEngineCore:
    engine_ranks_managed = (0,)

    def __init__(self, renderer, **_):
        self.tokenizer = renderer.tokenizer
        vocabulary = self.tokenizer.get_vocab()
        matches = (entry for entry in _KNOWN_DELIMITERS if entry.end in vocabulary)
        self.delimiters = next(matches, THINK_DELIMITERS)
        """Tests of other families set this."""
        self.resources = SimpleNamespace(engine_dead=False, stop_requested=False)
        self.running = {}
        self.requests = []
        """Every request received, unless set to None."""
        self.per_step = (1, 1)
        """The range of tokens that a request generates in a step. 0 simulates preemption."""
        self.delay = 0
        self.cpu_seconds = 0
        self.generated_token_count = 0
        self.has_prefix_cache = True
        self.rng = random.Random(0)
        self.has_work = asyncio.Event()

    def encode(self, text):
        text = text.replace(EOS, self.tokenizer.eos_token)
        return self.tokenizer.encode(text, add_special_tokens=False)

    async def get_supported_tasks_async(self):
        return ("generate",)

    async def add_request_async(self, request):
        self.cpu_seconds -= time.thread_time()
        if self.requests is not None:
            self.requests.append(request)
        params = request.sampling_params
        text = self.tokenizer.decode(request.prompt_token_ids)
        role = get_role(params)
        # As in vLLM, a grammar applies to a continuation only if `reasoning_ended` is set.
        is_continuation = role in (Role.ANSWER, Role.DRAFT, Role.AUDIT)
        has_grammar = bool(params.structured_outputs) and (
            not is_continuation or request.reasoning_ended
        )
        pairs = generate_fake_tokens(
            text,
            self.encode,
            self.delimiters,
            is_probe=role == Role.PROBE,
            has_grammar=has_grammar,
            is_grammar_active=has_grammar and request.reasoning_ended,
            banned_tokens=[word[0] for word in params.bad_words_token_ids or () if len(word) == 1],
            min_tokens=params.min_tokens,
        )
        fails = role in (Role.PROBE, Role.DRAFT) and Script.from_prompt(text).probes_fail
        self.running[request.request_id] = SimpleNamespace(
            request=request, pairs=pairs, output_count=0, fails=fails
        )
        self.has_work.set()
        self.cpu_seconds += time.thread_time()

    async def abort_requests_async(self, request_ids):
        for request_id in request_ids:
            self.running.pop(request_id, None)

    async def get_output_async(self):
        await asyncio.sleep(self.delay)
        while not self.running and not self.resources.engine_dead:
            self.has_work.clear()
            await self.has_work.wait()
        if self.resources.engine_dead:
            raise EngineDeadError()
        self.cpu_seconds -= time.thread_time()
        steps = map(self.step_request, list(self.running.values()))
        batch = build_output_batch([step for step in steps if step])
        self.cpu_seconds += time.thread_time()
        return batch

    def step_request(self, state):
        request, pairs, finish = state.request, [], None
        params = request.sampling_params
        for _ in range(self.rng.randint(*self.per_step)):
            pairs.append(next(state.pairs))
            token = pairs[-1][0]
            if token == params.eos_token_id or token in params.stop_token_ids:
                finish = FinishReason.STOP
            elif state.output_count + len(pairs) >= params.max_tokens:
                finish = FinishReason.LENGTH
            if state.fails:
                finish = FinishReason.ERROR
            if finish is not None:
                del self.running[request.request_id]
                break
        if not pairs:
            return None
        tokens = [token for token, _ in pairs]
        output = EngineCoreOutput(request.request_id, tokens, finish_reason=finish)
        if not state.output_count:
            length = len(request.prompt_token_ids)
            is_cached = self.has_prefix_cache and get_role(params) not in (None, Role.REASONING)
            output.prefill_stats = PrefillStats()
            output.prefill_stats.set(length, is_cached * (length - 1) // BLOCK_SIZE * BLOCK_SIZE, 0)
        state.output_count += len(pairs)
        self.generated_token_count += len(pairs)
        return output, [] if params.logprobs is None else pairs

    def simulate_crash(self):
        self.resources.engine_dead = True
        self.has_work.set()

    async def add_lora_async(self, request):
        return True

    async def reset_mm_cache_async(self):
        pass

    def shutdown(self, timeout=None):
        pass
