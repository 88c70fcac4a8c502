"""Steps the real scheduler and KV cache manager against a simulated worker and frontend.

The worker stores a hash of the token prefix in each KV slot and checks every slot that attention
would read, so a request that is given a wrong, stale or unwritten block fails the test.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import accumulate, count
from random import Random

import torch
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface
from vllm.v1.core import single_type_kv_cache_manager
from vllm.v1.core.kv_cache_utils import init_none_hash
from vllm.v1.engine import core
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from suffice_engine.vllm.roles import CHOICE_KEY, ROLE_KEY, SHARED_LENGTH_KEY, Role

BLOCK_SIZE = 16
STEP_SECONDS = 0.02
VOCABULARY_SIZE = 200


def build_cache_group(layer_name: str, sliding_window: int | None):
    shape = {"block_size": BLOCK_SIZE, "num_kv_heads": 1, "head_size": 64, "dtype": torch.bfloat16}
    window = {"sliding_window": sliding_window} if sliding_window else {}
    if hasattr(kv_cache_interface, "KVCacheGroupSpec"):  # vLLM 0.32
        name = "SlidingWindowSpec" if window else "FullAttentionSpec"
        spec = getattr(kv_cache_interface, name)(**shape, **window)
        return kv_cache_interface.KVCacheGroupSpec([layer_name], spec)
    name = "SlidingWindowManager" if window else "FullAttentionManager"
    spec = kv_cache_interface.AttentionSpec(**shape)
    layer_config = getattr(single_type_kv_cache_manager, name).layer_config(spec, **window)
    return kv_cache_interface.KVCacheGroup.from_layers({layer_name: layer_config})


def build_mamba_group():
    """Return a group of recurrent state, whose contents the simulated worker does not check."""
    shape = {"block_size": BLOCK_SIZE, "shapes": ((1, 1),), "dtypes": (torch.float32,)}
    if hasattr(kv_cache_interface, "KVCacheGroupSpec"):  # vLLM 0.32
        spec = kv_cache_interface.MambaSpec(**shape, mamba_cache_mode="align")
        return kv_cache_interface.KVCacheGroupSpec(["mamba"], spec)
    layer_config = single_type_kv_cache_manager.MambaManager.layer_config(
        kv_cache_interface.MambaSpec(**shape), enable_prefix_caching=True
    )
    return kv_cache_interface.KVCacheGroup.from_layers({"mamba": layer_config})


def hash_prefixes(tokens: Sequence[int], salt: str | None) -> list[int]:
    """Return the simulated KV entry of each position."""
    seed = sum((salt or "").encode())
    return list(accumulate(tokens, lambda entry, token: hash((entry, token)), initial=seed))[1:]


class SimulatedEngine:
    """`sliding_windows` has one entry per attention group, None for full attention."""

    def __init__(
        self,
        config,
        block_count: int,
        sliding_windows: Sequence[int | None] = (None,),
        has_mamba: bool = False,
    ):
        config.cache_config.num_gpu_blocks = block_count
        groups = [build_cache_group(f"layer{i}", size) for i, size in enumerate(sliding_windows)]
        groups += [build_mamba_group()] if has_mamba else []
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=kv_cache_interface.KVCacheConfig(block_count, [], groups),
            structured_output_manager=StructuredOutputManager(config),
            block_size=BLOCK_SIZE,
        )
        init_none_hash(sha256)
        self._block_hasher = core.get_request_block_hasher(BLOCK_SIZE, sha256)
        self.step_count = 0
        self.cached_token_counts: dict[Request, int] = {}
        """The cache hit of each request at its first admission."""
        self._sliding_windows = sliding_windows
        self._pipeline_depth = 2 if config.scheduler_config.async_scheduling else 1
        self._steps_in_flight = deque()
        self._memory = [[None] * BLOCK_SIZE for _ in range(block_count)]
        self._entries: dict[Request, list[int]] = {}
        self._request_numbers = count()

    @property
    def used_block_count(self) -> int:
        return sum(block.ref_cnt > 0 for block in self._block_pool.blocks if not block.is_null)

    @property
    def _block_pool(self):
        return self.scheduler.kv_cache_manager.block_pool

    def get_time(self) -> float:
        return self.step_count * STEP_SECONDS

    def add_request(
        self,
        role: Role | None,
        prompt: Sequence[int],
        max_tokens: int = 1000,
        choice_id: str = "choice",
        shared_length: int = 0,
        cache_salt: str | None = None,
        **sampling_fields,
    ) -> Request:
        extra_args = {ROLE_KEY: role, CHOICE_KEY: choice_id, SHARED_LENGTH_KEY: shared_length}
        request = Request(
            f"{role}-{next(self._request_numbers)}",
            list(prompt),
            SamplingParams(
                max_tokens=max_tokens, extra_args=role and extra_args, **sampling_fields
            ),
            None,
            cache_salt=cache_salt,
            block_hasher=self._block_hasher,
        )
        self._entries[request] = hash_prefixes(prompt, cache_salt)
        self.scheduler.add_request(request)
        return request

    def add_fork(
        self, role: Role, parent: Request, shared_length: int, max_tokens: int = 3, **options
    ) -> Request:
        """Add a request whose prompt is a prefix of `parent` and 5 forced tokens."""
        prompt = [*parent.all_token_ids[:shared_length], *[VOCABULARY_SIZE] * 5]
        options.setdefault("choice_id", parent.sampling_params.extra_args[CHOICE_KEY])
        return self.add_request(role, prompt, max_tokens, shared_length=shared_length, **options)

    def abort(self, request: Request) -> None:
        self.scheduler.finish_requests([request.request_id], RequestStatus.FINISHED_ABORTED)

    def step(self) -> list[Request]:
        """Run one iteration of the engine core's loop, and return the newly admitted requests."""
        self.step_count += 1
        admitted_count = len(self.cached_token_counts)
        if self.scheduler.has_requests():
            scheduler_output = self.scheduler.schedule()
            self._steps_in_flight.append((scheduler_output, self._execute(scheduler_output)))
            if len(self._steps_in_flight) == self._pipeline_depth:
                self.scheduler.update_from_output(*self._steps_in_flight.popleft())
        elif self._steps_in_flight:
            self.scheduler.update_from_output(*self._steps_in_flight.popleft())
        return list(self.cached_token_counts)[admitted_count:]

    def run_until(self, condition, max_step_count: int = 5000) -> None:
        for _ in range(max_step_count):
            if condition():
                return
            self.step()
        raise AssertionError(f"no progress in {max_step_count} steps")

    def run_until_idle(self) -> None:
        self.run_until(lambda: not (self.scheduler.has_requests() or self._steps_in_flight))

    def _execute(self, scheduler_output) -> ModelRunnerOutput:
        for source_id, destination_id in scheduler_output.kv_cache_block_copies or ():
            self._memory[destination_id] = self._memory[source_id].copy()
        batch, sampled_tokens = [], []
        for request_id, token_count in scheduler_output.num_scheduled_tokens.items():
            request = self.scheduler.requests[request_id]
            end = request.num_computed_tokens
            self.cached_token_counts.setdefault(request, end - token_count)
            entries = self._entries[request]
            if end == len(entries):  # The next token is a function of the prefix.
                entries.append(hash((entries[-1], entries[-1] % VOCABULARY_SIZE)))
            is_sampled = end >= request.num_tokens
            sampled_tokens.append([entries[end - 1] % VOCABULARY_SIZE] if is_sampled else [])
            block_tables = self.scheduler.kv_cache_manager.get_block_ids(request_id)
            block_tables = block_tables[: len(self._sliding_windows)]
            batch.append((request_id, entries, block_tables, end - token_count, end))
        # As in an attention layer, the whole batch writes before any request reads.
        for _, entries, block_tables, start, end in batch:
            for block_table in block_tables:
                for position in range(start, end):
                    block_index, offset = divmod(position, BLOCK_SIZE)
                    self._memory[block_table[block_index]][offset] = entries[position]
        for request_id, entries, block_tables, start, end in batch:
            for block_table, window in zip(block_tables, self._sliding_windows, strict=True):
                first = max(0, start - window + 1) if window else 0
                stored = [entry for block_id in block_table for entry in self._memory[block_id]]
                assert stored[first:end] == entries[first:end], f"{request_id} read a wrong block"
        request_ids = list(scheduler_output.num_scheduled_tokens)
        values = {
            "req_ids": request_ids,
            "req_id_to_index": {request_id: i for i, request_id in enumerate(request_ids)},
            "sampled_token_ids": sampled_tokens,
        }
        names = {field.name for field in fields(ModelRunnerOutput)}
        return ModelRunnerOutput(**{name: values[name] for name in values.keys() & names})


@dataclass
class ForkRecord:
    request: Request
    parent: Request
    shared_length: int
    was_parent_preempted: bool
    """Whether the parent had lost the shared tokens when the fork was sent."""

    @property
    def replaces_preempted_parent(self) -> bool:
        """True if the parent never resumed, so the fork had to do the parent's recomputation."""
        return self.was_parent_preempted and self.parent.num_computed_tokens == 0


def simulate_choice(
    engine: SimulatedEngine, rng: Random, choice_id: str, records: list[ForkRecord]
) -> Iterator[None]:
    """Act as the frontend for one choice, yielding once per engine step.

    The choice is probed at random intervals, and then stops, ends by itself or is canceled.
    """
    prompt = [rng.randrange(VOCABULARY_SIZE) for _ in range(rng.randint(5, 80))]
    stop_length = len(prompt) + rng.randint(20, 150)
    max_tokens = stop_length - len(prompt) + rng.choice([0, 1, 3, 200])
    parent = engine.add_request(Role.REASONING, prompt, max_tokens, choice_id)

    def wait_until(condition) -> Iterator[None]:
        while not condition():
            yield
        for _ in range(rng.randint(0, 2)):  # The round trip through the frontend.
            yield

    def add_fork(role: Role, length: int, max_tokens: int) -> Request:
        is_preempted = parent.num_computed_tokens < length - 1
        fork = engine.add_fork(role, parent, length, max_tokens)
        records.append(ForkRecord(fork, parent, length, is_preempted))
        return fork

    length = len(prompt)
    while length < stop_length:
        length = min(length + rng.randint(10, 60), stop_length)
        yield from wait_until(lambda length=length: parent.num_tokens >= length)
        if rng.random() < 0.8:
            probe = add_fork(Role.PROBE if length % 4 else Role.DRAFT, length, rng.randint(1, 12))
            if rng.random() < 0.03:
                engine.abort(probe)
                engine.abort(parent)
                return
            yield from wait_until(probe.is_finished)
    if rng.random() < 0.5:  # vLLM's fast path processes the abort before the answer.
        engine.abort(parent)
    answer = add_fork(Role.ANSWER, length, rng.randint(1, 60))
    engine.abort(parent)
    yield from wait_until(answer.is_finished)


def simulate_load(engine: SimulatedEngine, seed: int, choice_count: int) -> list[ForkRecord]:
    """Serve `choice_count` choices that all arrive at once, and return their forks."""
    rng, records = Random(seed), []
    choices = [simulate_choice(engine, rng, f"choice{i}", records) for i in range(choice_count)]

    def advance_choices() -> bool:
        choices[:] = [choice for choice in choices if next(choice, "done") != "done"]
        return not choices

    engine.run_until(advance_choices, max_step_count=1000 * choice_count)
    engine.run_until_idle()
    return records
