"""vLLM's CPU worker, with logit attribution, FROST loading and CPU-specific workarounds."""

from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker

from suffice_engine.vllm.patches.cpu_linear import disable_onednn, patch_linear_layers
from suffice_engine.vllm.patches.cpu_sampler import patch_token_ranks
from suffice_engine.vllm.worker.attribution import AttributionWorkerMixin
from suffice_engine.vllm.worker.frost_loading import FrostWorkerMixin
from suffice_kernels.cpu_gemm import needs_fbgemm


class PatchedCPUWorker(AttributionWorkerMixin, FrostWorkerMixin, CPUWorker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        patch_token_ranks()
        if not (self.model_config.enforce_eager and needs_fbgemm(self.model_config.dtype)):
            return super().load_model(*args, **kwargs)
        with disable_onednn():
            super().load_model(*args, **kwargs)
        patch_linear_layers(self.get_model())

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        """Sample without the seeded generators of requests whose prefill is incomplete.

        The V1 model runner samples a token for those requests, discards it and rewinds the
        generator with `set_offset`, which raises an exception for a CPU generator.
        """
        runner = self.model_runner
        if not hasattr(runner, "discard_request_mask"):  # Only the V1 model runner has it.
            return super().sample_tokens(*args, **kwargs)
        generators = runner.input_batch.generators
        is_discarded = runner.discard_request_mask.np
        removed = {row: generators.pop(row) for row in list(generators) if is_discarded[row]}
        try:
            return super().sample_tokens(*args, **kwargs)
        finally:
            generators.update(removed)
