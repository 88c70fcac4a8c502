"""The vLLM defaults that the server and offline recording share."""

import ctypes.util
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from suffice_engine.errors import SufficeError
from suffice_engine.vllm.attention_flags import add_attention_flag, resolve_checkpoint

MIN_VERSION, MAX_VERSION = (0, 32), (0, 36)
CPU_WORKER = "suffice_engine.vllm.worker.cpu.PatchedCPUWorker"
GPU_WORKER = "suffice_engine.vllm.worker.gpu.GPUWorker"
_SCHEDULER = "suffice_engine.vllm.engine_core.scheduler.ProbeAwareScheduler"
_MAX_UNBOUND_CORE_COUNT = 8
_HUB_TIMEOUT_SECONDS = 10
_PREFIX_MATCH_UNIT = 16
"""A Mamba hybrid's blocks hold hundreds of tokens. With this unit, a fork can resume from a state
that an earlier fork cached inside a block."""


def check_version(version: str) -> None:
    release = tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
    if not MIN_VERSION <= release <= MAX_VERSION:
        raise SufficeError(
            "vLLM {} is outside the tested range, {}.{} to {}.{}".format(
                version, *MIN_VERSION, *MAX_VERSION
            )
        )


def prepare_vllm() -> None:
    """Check the installed vLLM and set its environment variables. Call it before importing vLLM."""
    if find_spec("vllm") is None:
        raise SufficeError("vLLM is not installed: run `make setup`, or install the gpu extra")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    import vllm

    check_version(vllm.__version__)


def parse_engine_flags(
    parser: ArgumentParser, parse: Callable[[], Namespace], uses_probes: bool = True
) -> Namespace:
    """Call `parse` once to detect the model, and again with defaults that explicit flags override.

    If `uses_probes` is False, the default scheduler is vLLM's.
    """
    from vllm.platforms import current_platform

    from suffice_engine.vllm.frontend.model_detection import (
        detect_reasoning_flags,
        load_model_type,
    )

    add_attention_flag(parser)
    initial_args = parse()
    model_name = initial_args.model = getattr(initial_args, "model_tag", None) or initial_args.model
    frost_config = resolve_checkpoint(initial_args)
    check_hub_reachable(initial_args.model, initial_args.revision)
    model_type = load_model_type(initial_args)
    defaults = detect_reasoning_flags(initial_args, model_type)
    if frost_config:
        defaults |= {"served_model_name": [model_name], "worker_cls": GPU_WORKER}
    if defaults.get("reasoning_parser"):
        defaults |= {
            "enable_prefix_caching": True,
            # Sliding-window and Mamba layers otherwise cache no prefix that a probe can reuse.
            "prefix_cache_retention_interval": None,
        }
        if uses_probes:
            defaults["scheduler_cls"] = _SCHEDULER
            if _supports_prefix_match_unit(initial_args, model_type):
                defaults["prefix_match_unit"] = _PREFIX_MATCH_UNIT
    if current_platform.is_cpu():
        defaults |= _configure_cpu(initial_args, parser)
    parser.set_defaults(**defaults)
    args = parse()
    args.model = args.model_tag = initial_args.model
    args.additional_config = {**args.additional_config, **frost_config}
    if frost_config and (args.worker_cls != defaults["worker_cls"] or not supports_custom_worker()):
        raise SufficeError(
            f"{model_name} needs the default --worker-cls, on a CPU or a CUDA-like device"
        )
    return args


def check_hub_reachable(model: str, revision: str | None) -> None:
    """Raise SufficeError if `model` must be downloaded and the hub does not respond.

    The hub client would retry for minutes.
    """
    from huggingface_hub import constants, get_session, try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError
    from vllm import envs

    if Path(model).exists() or constants.HF_HUB_OFFLINE or envs.VLLM_USE_MODELSCOPE:
        return
    try:
        if try_to_load_from_cache(model, "config.json", revision=revision):
            return
    except HFValidationError:  # Not a repo id: vLLM resolves it or reports the error.
        return
    try:
        get_session().head(constants.ENDPOINT, timeout=_HUB_TIMEOUT_SECONDS, follow_redirects=False)
    except Exception as error:  # The HTTP library depends on the version of huggingface_hub.
        raise SufficeError(
            f"{model} is not a local directory and is not cached, "
            f"and the hub at {constants.ENDPOINT} is unreachable: {error}"
        ) from None


def supports_custom_worker() -> bool:
    from vllm.platforms import current_platform

    return current_platform.is_cpu() or current_platform.is_cuda_alike()


def _supports_prefix_match_unit(args: Namespace, model_type: str) -> bool:
    """A draft model, a KV connector or context parallelism adds constraints that vLLM checks only
    after it has loaded the weights.
    """
    from suffice_engine.vllm.frontend.model_families import MAMBA_HYBRID_MODEL_TYPES

    return model_type in MAMBA_HYBRID_MODEL_TYPES and not (
        args.speculative_config
        or args.spec_method
        or args.spec_model
        or args.kv_transfer_config
        or args.kv_offloading_size
        or args.decode_context_parallel_size > 1
        or (args.block_size or 0) % _PREFIX_MATCH_UNIT
    )


def _configure_cpu(initial_args: Namespace, parser: ArgumentParser) -> dict[str, Any]:
    """Set the CPU environment variables, and return the CPU flag defaults."""
    import psutil

    flags: dict[str, Any] = {
        "block_size": 32,  # The minimum, because a fork may recompute a partial block.
        "enforce_eager": True,  # Compiling takes minutes on a CPU.
        "max_model_len": -1,  # The longest that fits in the KV cache.
        "worker_cls": CPU_WORKER,
    }
    worker_count = (
        initial_args.tensor_parallel_size
        * initial_args.pipeline_parallel_size
        * initial_args.data_parallel_size
    )
    if initial_args.gpu_memory_utilization == parser.get_default("gpu_memory_utilization"):
        flags["kv_cache_memory_bytes"] = psutil.virtual_memory().total // 4 // worker_count
    core_count = len(psutil.Process().cpu_affinity())
    if core_count <= _MAX_UNBOUND_CORE_COUNT:
        # vLLM would reserve a core for a scheduler process that busy-waits.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, core_count // worker_count)))
        if worker_count == 1:
            os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    openmp = Path(sys.prefix, "lib", "libiomp5.so")
    libraries = [ctypes.util.find_library("tcmalloc_minimal"), openmp if openmp.exists() else None]
    os.environ.setdefault("LD_PRELOAD", ":".join(str(path) for path in libraries if path))
    return flags
