"""Holds references to the KV blocks of a token prefix, so that vLLM cannot reuse them."""

from collections.abc import Iterator
from dataclasses import dataclass

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import BlockHash, KVCacheBlock
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheSpec
from vllm.v1.request import Request

from suffice_engine.vllm.engine_core.window_margin import WindowMargins


@dataclass(frozen=True)
class Prefix:
    """The blocks that hold the first `token_count` tokens of a request, by KV cache group."""

    block_groups: tuple[list[KVCacheBlock], ...]
    token_count: int


def supports_block_sharing(scheduler: Scheduler) -> bool:
    """Return True if a request can start at any token position of another request's blocks.

    Each cache entry must depend only on the tokens up to its position and never be rewritten.
    That excludes speculative decoding, recurrent or compressed state, and context parallelism.
    """
    parallel_config = scheduler.parallel_config
    return (
        scheduler.vllm_config.speculative_config is None
        and scheduler.aux_output_connector is None
        and not scheduler.prefix_replay_tokens
        and parallel_config.decode_context_parallel_size == 1
        and parallel_config.prefill_context_parallel_size == 1
        and all(spec.tokens_per_state == 1 for spec in _iterate_cache_specs(scheduler))
        and all(
            type(manager) in (FullAttentionManager, SlidingWindowManager)
            and manager.block_size == scheduler.hash_block_size
            for manager in scheduler.kv_cache_manager.coordinator.single_type_managers
        )
    )


def _iterate_cache_specs(scheduler: Scheduler) -> Iterator[KVCacheSpec]:
    for group in scheduler.kv_cache_config.kv_cache_groups:
        if hasattr(group, "kv_cache_spec"):  # vLLM 0.32
            yield group.kv_cache_spec
        else:
            yield from group.kv_cache_specs.values()


class PrefixPinner:
    """Finds the blocks that a fork can start from, and counts references to them."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._cache: KVCacheManager = scheduler.kv_cache_manager
        self._block_size: int = scheduler.hash_block_size
        self._supports_sharing = supports_block_sharing(scheduler)
        self.window_margins = WindowMargins(self._cache)

    def pin(self, prefix: Prefix) -> None:
        self._cache.block_pool.touch(_flatten_blocks(prefix))

    def unpin(self, prefix: Prefix) -> None:
        # vLLM evicts in the order of freeing, and the end of a prefix should go first.
        self._cache.block_pool.free_blocks(reversed(_flatten_blocks(prefix)))

    def get_computed_prefix(self, request: Request) -> Prefix:
        """Return the blocks of `request`, which must not have been freed yet.

        Tokens of steps in flight are included, because workers execute steps in order.
        """
        block_groups = tuple(map(list, self._cache.get_blocks(request.request_id).blocks))
        self.window_margins.restore_blocks(request, block_groups)
        return Prefix(block_groups, min(request.num_computed_tokens, request.num_tokens))

    def find_cached_prefix(self, request: Request) -> Prefix:
        """Return the full blocks that vLLM's prefix cache has for `request`."""
        blocks, token_count, _ = self._cache.get_computed_blocks(request)
        return Prefix(tuple(map(list, blocks.blocks)), token_count)

    def find_shared_prefix(
        self, fork: Request, parent: Request, parent_prefix: Prefix, shared_length: int
    ) -> Prefix | None:
        """Return the part of `parent_prefix` that `fork` can use, or None if sharing is unsafe."""
        # The last prompt token is always computed, for its logits.
        token_count = min(shared_length, parent_prefix.token_count, fork.num_tokens - 1)
        if not (
            self._supports_sharing
            and token_count > 0
            and self._may_read_cache(fork)
            and self._has_same_prefix(fork, parent, token_count)
        ):
            return None
        block_count = -(-token_count // self._block_size)
        block_groups = tuple(blocks[:block_count] for blocks in parent_prefix.block_groups)
        managers = self._cache.coordinator.single_type_managers
        for manager, blocks in zip(managers, block_groups, strict=True):
            first_index = manager.get_num_skipped_tokens(token_count) // self._block_size
            if first_index >= len(blocks) or any(block.is_null for block in blocks[first_index:]):
                return None  # The parent's sliding window has moved past the fork position.
        return Prefix(block_groups, token_count)

    def find_shared_hashes(
        self, fork: Request, parent: Request, shared_length: int
    ) -> list[BlockHash]:
        """Return the block hashes of `parent` that `fork` would have too. This is thread-safe."""
        hashes = parent.block_hashes[: shared_length // self._block_size]
        prefix = slice(len(hashes) * self._block_size)
        is_shared = (
            self._supports_sharing
            and _have_same_hash_keys(fork, parent)
            and fork.all_token_ids[prefix] == parent.all_token_ids[prefix]
        )
        return hashes if is_shared else []

    def _may_read_cache(self, request: Request) -> bool:
        # vLLM 0.36 also limits the cache hit of a request that scores part of its prompt.
        hit_limit = getattr(request, "prefix_cache_hit_limit", None)
        return self._cache.prefix_cache_lookup_enabled(request) and hit_limit is None

    def _has_same_prefix(self, fork: Request, parent: Request, token_count: int) -> bool:
        """Return True if both requests give the same KV entries for `token_count` tokens."""
        # A block hash covers all earlier tokens, so only the partial block is compared directly.
        full_block_count = token_count // self._block_size
        last_hash = slice(max(full_block_count - 1, 0), full_block_count)
        partial_block = slice(full_block_count * self._block_size, token_count)
        return (
            _have_same_hash_keys(fork, parent)
            and fork.block_hashes[last_hash] == parent.block_hashes[last_hash]
            and list(fork.all_token_ids[partial_block]) == list(parent.all_token_ids[partial_block])
        )


def _have_same_hash_keys(fork: Request, parent: Request) -> bool:
    """Return True if equal tokens give both requests equal KV entries and block hashes."""
    return (
        not any(entry.mm_features or entry.prompt_embeds is not None for entry in (fork, parent))
        and fork.cache_salt == parent.cache_salt
        and fork.lora_request == parent.lora_request
    )


def _flatten_blocks(prefix: Prefix) -> list[KVCacheBlock]:
    return [block for blocks in prefix.block_groups for block in blocks if not block.is_null]
