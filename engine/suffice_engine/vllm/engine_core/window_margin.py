"""Keeps the blocks that have just left a parent's sliding window.

A parent continues to generate while it is probed, so a fork starts behind it and needs an earlier
window. vLLM has already freed those blocks, and a full cache reuses them at once.
"""

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.request import Request

MARGIN_TOKEN_COUNT = 128
"""How far behind its parent any fork can start without depending on the prefix cache."""


class WindowMargins:
    def __init__(self, cache: KVCacheManager) -> None:
        self._block_pool = cache.block_pool
        self._managers = {
            group_index: manager
            for group_index, manager in enumerate(cache.coordinator.single_type_managers)
            if type(manager) is SlidingWindowManager
        }
        self._margins: dict[Request, dict[tuple[int, int], KVCacheBlock]] = {}
        """Each parent's pinned blocks, by KV cache group index and block table index."""

    @property
    def is_enabled(self) -> bool:
        return bool(self._managers)

    def update(self, parent: Request, probe_position: int | None) -> None:
        """Pin the blocks that `parent` may free in the next step. Unpin those past the margin.

        The margin extends back to `probe_position`, where an answer may still start.
        """
        previous_margin, margin = self._margins.get(parent, {}), {}
        position = parent.num_computed_tokens  # It is 0 after a preemption.
        margin_start = position - MARGIN_TOKEN_COUNT
        if probe_position is not None:
            margin_start = min(margin_start, probe_position)
        for group_index, manager in self._managers.items():
            start, end = (
                manager.get_num_skipped_tokens(token_count) // manager.block_size
                for token_count in (margin_start, position)
            )
            for index in range(start, end):
                block = manager.req_to_blocks[parent.request_id][index]
                block = previous_margin.get((group_index, index), block)
                if not block.is_null:
                    margin[group_index, index] = block
        if margin.keys() != previous_margin.keys():
            self._block_pool.touch(list(margin.values()))
            self.release(parent)
            self._margins[parent] = margin

    def restore_blocks(self, parent: Request, block_groups: tuple[list[KVCacheBlock], ...]) -> None:
        """Write the margin of `parent` into `block_groups`, a copy of its block tables."""
        for (group_index, index), block in self._margins.get(parent, {}).items():
            if index < len(block_groups[group_index]):
                block_groups[group_index][index] = block

    def release(self, parent: Request) -> None:
        self._block_pool.free_blocks(list(self._margins.pop(parent, {}).values()))

    def release_all(self) -> None:
        for parent in list(self._margins):
            self.release(parent)
