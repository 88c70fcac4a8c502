"""vLLM's GPU worker, with logit attribution and FROST checkpoint loading."""

from vllm.v1.worker.gpu_worker import Worker

from suffice_engine.vllm.worker.attribution import AttributionWorkerMixin
from suffice_engine.vllm.worker.frost_loading import FrostWorkerMixin


class GPUWorker(AttributionWorkerMixin, FrostWorkerMixin, Worker):
    pass
