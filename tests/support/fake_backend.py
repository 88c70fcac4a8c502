"""The driver's Backend over the fake model, with random delays and without vLLM."""

import asyncio
import random
import re
from dataclasses import dataclass

from suffice_engine import Policy
from suffice_engine.core.events import Finish
from suffice_engine.core.prompt_state import detect_initial_phase
from suffice_engine.core.reasoning_format import TokenizerAdapter
from suffice_engine.core.result import AuditResult, ChoiceResult
from suffice_engine.core.scanner import Scanner
from suffice_engine.core.state_machine import ChoiceConfig, ChoiceStateMachine
from suffice_engine.policies.base import Plan, PolicyContext, create_plan
from suffice_engine.policies.registry import parse_policy
from suffice_engine.runtime.backend import Chunk
from suffice_engine.runtime.driver import ChoiceDriver
from tests.support.fake_model import EOS, THINK_DELIMITERS, TURN, Script, generate_fake_tokens


def create_word_tokenizer(delimiters=THINK_DELIMITERS, split_delimiters=False):
    """Return an adapter whose tokens are words. A split delimiter takes several tokens."""
    token_texts, token_ids = {}, {}
    special_texts = [EOS, "<|im_start|>", delimiters.call_start, delimiters.call_end]
    if not split_delimiters:
        special_texts += [delimiters.start, delimiters.end]
    special_pattern = "|".join(map(re.escape, special_texts))
    pattern = re.compile(rf"{special_pattern}|\.?\n+| ?[A-Za-z0-9]+|.", re.DOTALL)

    def encode(text):
        tokens = []
        for token_text in pattern.findall(text):
            tokens.append(token_ids.setdefault(token_text, len(token_ids)))
            token_texts[tokens[-1]] = token_text
        return tokens

    def decode(tokens):
        return "".join(token_texts[token] for token in tokens)

    boundaries = frozenset(encode(EOS + "<|im_start|>"))
    return TokenizerAdapter(delimiters, token_texts, encode, decode, boundaries)


class FakeStream:
    def __init__(self, backend, pairs, max_tokens, fails=False):
        self.backend, self.pairs, self.max_tokens, self.fails = backend, pairs, max_tokens, fails
        self.buffer, self.finish, self.task = [], None, None
        self.has_output = asyncio.Event()

    async def generate_tokens(self):
        backend = self.backend
        for count, pair in enumerate(self.pairs, 1):
            while backend.rng.random() < backend.delay_probability:
                await asyncio.sleep(0)
            self.buffer.append(pair)
            backend.generated_token_count += 1
            if backend.tokenizer_adapter.token_texts[pair[0]] == EOS:
                self.finish = Finish("stop", ends_with_stop_token=True)
            elif count >= self.max_tokens:
                self.finish = Finish("length")
            self.has_output.set()
            if self.finish:
                return

    async def submit(self):
        if self.fails:
            raise RuntimeError("rejected")
        self.task = asyncio.create_task(self.generate_tokens())
        self.backend.open_streams.add(self)

    async def consume(self, handle_chunk):
        while True:
            await self.has_output.wait()
            self.has_output.clear()
            pairs, self.buffer = self.buffer, []
            tokens, logprobs = [token for token, _ in pairs], [dict([pair]) for pair in pairs]
            chunk = Chunk(tokens, self.finish, logprobs, top_logprobs=logprobs)
            if handle_chunk(chunk) or self.finish:
                return

    async def close(self):
        if self.task:
            self.task.cancel()
        self.backend.open_streams.discard(self)
        return len(self.buffer)


class FakeBackend:
    def __init__(self, tokenizer_adapter, prompt, max_tokens, seed=0):
        self.tokenizer_adapter, self.prompt, self.max_tokens = tokenizer_adapter, prompt, max_tokens
        self.rng = random.Random(seed)
        self.delay_probability = self.rng.uniform(0.05, 0.8)
        self.open_streams = set()
        self.generated_token_count = 0
        self.forced_token_count = 0

    def generate_pairs(self, prefix, **options):
        adapter = self.tokenizer_adapter
        text = self.prompt + adapter.decode(prefix)
        return generate_fake_tokens(text, adapter.encode, adapter.delimiters, **options)

    def create_reasoning_stream(self, prefix):
        return FakeStream(self, self.generate_pairs(prefix), self.max_tokens - len(prefix))

    def create_answer_stream(self, prefix, forced_tokens, min_tokens=0, is_audit=False):
        self.forced_token_count += len(forced_tokens)
        tokens = [*prefix, *forced_tokens]
        pairs = self.generate_pairs(tokens, min_tokens=min_tokens)
        return FakeStream(self, pairs, self.max_tokens - len(tokens))

    def create_draft_stream(self, prefix, forced_tokens, max_tokens):
        if Script.from_prompt(self.prompt).probes_fail:
            return FakeStream(self, (), max_tokens, fails=True)
        stream = self.create_answer_stream(prefix, forced_tokens)
        stream.max_tokens = min(stream.max_tokens, max_tokens)
        return stream

    def create_probe_stream(self, prefix, prompt_tokens, max_tokens, stop_tokens, forces_statement):
        fails = Script.from_prompt(self.prompt).probes_fail
        self.forced_token_count += 0 if fails else len(prompt_tokens)
        pairs = self.generate_pairs([*prefix, *prompt_tokens], is_probe=True)
        return FakeStream(self, pairs, max_tokens, fails)


@dataclass
class FakeChoice:
    """One choice on a FakeBackend. `run` fills in the fields that default to None."""

    plan: Plan
    backend: FakeBackend
    driver: ChoiceDriver
    emitted_snapshots: list[list[int]]
    text: str | None = None
    result: ChoiceResult | None = None
    audit: AuditResult | None = None

    @property
    def machine(self):
        return self.driver.machine

    async def run(self):
        await self.driver.run()
        self.text = self.backend.tokenizer_adapter.decode(self.machine.tokens)
        self.result = self.driver.build_result()
        self.audit = self.driver.audit and await self.driver.audit.wait_for_result()


def create_fake_choice(
    script, policy, *, tokenizer_adapter=None, context=None, max_tokens=4000, seed=0, **config
):
    """`policy` is a Policy or a `stop_policy` value. `config` has more ChoiceConfig fields."""
    adapter = tokenizer_adapter or create_word_tokenizer()
    backend = FakeBackend(adapter, f"{script}\n{TURN}", max_tokens, seed)
    policy = policy if isinstance(policy, Policy) else parse_policy(policy)
    plan = create_plan(policy, context or PolicyContext())
    config.setdefault("ensures_answer", getattr(policy, "name", None) != "off")
    phase = detect_initial_phase(adapter.encode(backend.prompt), adapter)
    machine = ChoiceStateMachine(
        ChoiceConfig(plan.policy, plan.is_shadow, max_tokens=max_tokens, **config),
        Scanner(adapter.delimiters, adapter.token_texts, phase),
        lambda text: len(adapter.encode(text)),
    )
    snapshots = []
    driver = ChoiceDriver(
        machine, backend, adapter, lambda end: snapshots.append(machine.tokens[:end])
    )
    return FakeChoice(plan, backend, driver, snapshots)


def run_fake_choice(script, policy, **options):
    """Run a choice. Check that no emitted token is retracted and that every token is counted."""
    choice = create_fake_choice(script, policy, **options)
    asyncio.run(choice.run())
    backend, result, tokens = choice.backend, choice.result, choice.machine.tokens
    assert not backend.open_streams
    assert all(snapshot == tokens[: len(snapshot)] for snapshot in choice.emitted_snapshots)
    assert len(tokens) <= backend.max_tokens
    if choice.machine.finish != Finish("stop"):  # A final forced answer bypasses the backend.
        counted = len(tokens) + result.discarded_token_count + result.probe_token_count
        counted += choice.audit.generated_token_count if choice.audit else 0
        assert counted == backend.generated_token_count + backend.forced_token_count
    return choice
