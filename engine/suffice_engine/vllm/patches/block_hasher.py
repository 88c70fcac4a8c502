"""Lets a new request start from known block hashes, instead of hashing its whole prompt."""

from collections.abc import Callable
from typing import Any

from vllm.v1.core.kv_cache_utils import BlockHash, get_request_block_hasher
from vllm.v1.engine import core
from vllm.v1.request import Request

from suffice_engine.vllm.patches.base import replace_attribute


def patch_block_hasher(find_known_hashes: Callable[[Request], list[BlockHash]]) -> None:
    """Call this while the engine core creates its scheduler, which precedes its block hasher.

    `find_known_hashes` runs in the engine core's input thread.
    """

    def create_hasher(*args: Any, **kwargs: Any) -> Callable[[Request], list[BlockHash]]:
        hash_remaining_blocks = get_request_block_hasher(*args, **kwargs)

        def hash_blocks(request: Request) -> list[BlockHash]:
            if not request.block_hashes:
                request.block_hashes.extend(find_known_hashes(request))
            return hash_remaining_blocks(request)

        return hash_blocks

    replace_attribute(core, "get_request_block_hasher", create_hasher)
