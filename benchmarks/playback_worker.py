"""vLLM workers that run the model, then replace its logits so that it emits recorded tokens."""

import os
from pathlib import Path
from typing import Any

import torch
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu_worker import Worker

from benchmarks.playback_table import TABLE_PATH_VARIABLE, PlaybackTable
from suffice_engine.vllm.worker.cpu import PatchedCPUWorker


def load_table(device: torch.device) -> PlaybackTable:
    return PlaybackTable.from_file(Path(os.environ[TABLE_PATH_VARIABLE]), device)


class GpuPlaybackWorker(Worker):
    """Playback on Model Runner V2."""

    def compile_or_warm_up_model(self) -> Any:
        compilation_times = super().compile_or_warm_up_model()
        table, sample = load_table(self.device), Sampler.__call__

        def sample_recorded_tokens(sampler: Sampler, logits: torch.Tensor, batch: Any) -> Any:
            table.overwrite_logits(
                logits,
                token_ids=sampler.req_states.all_token_ids.gpu,
                row_indices=batch.expanded_idx_mapping,
                lengths=batch.positions[batch.logits_indices] + 1,
            )
            return sample(sampler, logits, batch)

        Sampler.__call__ = sample_recorded_tokens
        return compilation_times


class CpuPlaybackWorker(PatchedCPUWorker):
    """Playback on the V1 model runner, for checking the benchmark without a GPU."""

    def compile_or_warm_up_model(self) -> Any:
        compilation_times = super().compile_or_warm_up_model()
        runner = self.model_runner
        table, sample = load_table(self.device), runner._sample

        def sample_recorded_tokens(logits: torch.Tensor, spec_decode_metadata: Any) -> Any:
            batch = runner.input_batch
            table.overwrite_logits(
                logits,
                token_ids=torch.from_numpy(batch.token_ids_cpu),
                row_indices=torch.arange(batch.num_reqs),
                lengths=torch.from_numpy(batch.num_tokens_no_spec[: batch.num_reqs]).long(),
            )
            return sample(logits, spec_decode_metadata)

        runner._sample = sample_recorded_tokens
        return compilation_times
