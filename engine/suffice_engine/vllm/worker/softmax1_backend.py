"""A vLLM attention backend that runs decode-only steps on the Softmax₁ decode kernel."""

from functools import cache
from typing import Any

import torch
from torch.nn import Parameter
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionLayer,
    AttentionMetadata,
    AttentionType,
)
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from suffice_engine.errors import SufficeError
from suffice_kernels.decode import decode, get_unsupported_reason
from suffice_kernels.decode_validation import DecodeTestCase, check_tolerance

logger = init_logger("vllm.suffice")

_BaseBackend: Any = AttentionBackendEnum[
    "FLASH_ATTN" if current_platform.is_device_capability(90) else "TRITON_ATTN"
].get_class()
"""Runs all other steps. FlashAttention-3 supports sinks, but requires a Hopper GPU."""
_BaseImpl: Any = _BaseBackend.get_impl_cls()
_BaseBuilder: Any = _BaseBackend.get_builder_cls()


class Softmax1Impl(_BaseImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        layout = (self.num_heads, self.num_kv_heads, self.head_size, torch.get_default_dtype())
        if reason := get_unsupported_reason(*layout) or self._get_unsupported_feature():
            raise SufficeError(f"--attention-backend CUSTOM does not support this model: {reason}")
        self._window = self.sliding_window[0] + 1
        _check_decode_kernel(*layout, self._window)
        logger.info_once("Using Suffice's Softmax1 decode kernel.")

    def _get_unsupported_feature(self) -> str | None:
        features = {
            "learned sinks": isinstance(self.sinks, Parameter),
            "ALiBi": self.alibi_slopes is not None,
            "logit soft-capping": self.logits_soft_cap,
            "a quantized KV cache": self.kv_cache_dtype != "auto",
            "a custom attention mask": self.attn_type != AttentionType.DECODER
            or getattr(self, "chunk_lookback", -1) >= 0
            or getattr(get_current_vllm_config().model_config, "rswa_window", None),
            "context parallelism": self.dcp_world_size > 1,
            "batch invariance": envs.VLLM_BATCH_INVARIANT,
        }
        return next((f"a layer uses {name}" for name, enabled in features.items() if enabled), None)

    def forward(
        self,
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: AttentionMetadata | None,
        output: torch.Tensor,
        **output_scales: torch.Tensor | None,
    ) -> torch.Tensor:
        quantizes_output = any(scale is not None for scale in output_scales.values())
        if attn_metadata is None or attn_metadata.max_query_len > 1 or quantizes_output:
            return super().forward(
                layer, query, key, value, kv_cache, attn_metadata, output, **output_scales
            )
        page_table, lengths = attn_metadata.block_table, attn_metadata.seq_lens
        row_count = min(attn_metadata.num_actual_tokens, lengths.shape[0])
        inputs = (query[:row_count], kv_cache, page_table, lengths, self.scale)
        decode(*inputs, self._window, out=output[:row_count])
        return output

    def fused_output_quant_supported(self, quant_key: object) -> bool:
        return False


class Softmax1Builder(_BaseBuilder):
    @classmethod
    def get_cudagraph_support(cls, *args: object, **kwargs: object) -> AttentionCGSupport:
        """Restrict full CUDA graphs to decode-only steps, since they contain the decode kernel."""
        return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE


class Softmax1Backend(_BaseBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Softmax1Impl]:
        return Softmax1Impl

    @staticmethod
    def get_builder_cls() -> type[Softmax1Builder]:
        return Softmax1Builder


@cache
def _check_decode_kernel(
    head_count: int, kv_head_count: int, head_size: int, dtype: torch.dtype, window: int
) -> None:
    """Compare the kernel with the reference on a batch that uses KV splits and on a large batch."""
    for lengths in ([1, 0, 777, 3000], [*range(500, 0, -1)]):
        case = DecodeTestCase.from_lengths(
            lengths, head_count, kv_head_count, head_size, dtype, "cuda"
        )
        error = case.compute_error(decode(*case.inputs, window), window=window)
        check_tolerance("the Softmax1 decode kernel", error)
