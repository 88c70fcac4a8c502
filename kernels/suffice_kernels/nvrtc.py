"""Compiles CUDA source with NVRTC and launches it through the CUDA driver API."""

import ctypes
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc


def _check_result(result: tuple[Any, ...]) -> Any:
    """Return the value of a `(status, value)` result. Raise RuntimeError if status is nonzero."""
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA call failed with status {status!r}")
    return values[0] if values else None


def compile_cubin(
    source_path: Path, macros: Mapping[str, object], compute_capability: int
) -> tuple[bytes, str]:
    """Return the cubin for `compute_capability` (90 for sm_90) and the compiler log."""
    program = _check_result(
        nvrtc.nvrtcCreateProgram(source_path.read_bytes(), source_path.name.encode(), 0, [], [])
    )
    flags = [
        f"-arch=sm_{compute_capability}",
        f"-I{source_path.parent}",
        "-use_fast_math",
        "--ptxas-options=-v",
        *(f"-D{name}={value}" for name, value in macros.items()),
    ]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), list(map(str.encode, flags)))
        log = bytes(_check_result(nvrtc.nvrtcGetProgramLogSize(program)))
        _check_result(nvrtc.nvrtcGetProgramLog(program, log))
        if status:
            raise RuntimeError(f"failed to compile {source_path.name}:\n{log.decode()}")
        cubin = bytes(_check_result(nvrtc.nvrtcGetCUBINSize(program)))
        _check_result(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin, log.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class CudaKernel:
    """The kernel named `source_path.stem`, on the current device. It takes one struct argument."""

    def __init__(
        self, source_path: Path, macros: Mapping[str, object], block_size: int, shared_bytes: int
    ) -> None:
        major, minor = torch.cuda.get_device_capability()
        torch.cuda.synchronize()  # Makes PyTorch's CUDA context current.
        cubin, _ = compile_cubin(source_path, macros, 10 * major + minor)
        module = _check_result(driver.cuModuleLoadData(cubin))
        function = _check_result(driver.cuModuleGetFunction(module, source_path.stem.encode()))
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _check_result(driver.cuFuncSetAttribute(function, attribute, shared_bytes))
        blocks_per_sm = _check_result(
            driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, block_size, shared_bytes)
        )
        sm_count = torch.cuda.get_device_properties().multi_processor_count
        self.max_active_blocks: int = sm_count * blocks_per_sm
        """The number of thread blocks that the device runs concurrently."""
        self._function = function
        self._block_config = (block_size, 1, 1, shared_bytes)

    def launch(self, grid: tuple[int, int, int], arguments: ctypes.Structure) -> None:
        """Enqueue the kernel on PyTorch's current stream."""
        pointer = ctypes.c_void_p(ctypes.addressof(arguments))
        stream = torch.cuda.current_stream().cuda_stream
        launch_arguments = (*grid, *self._block_config, stream, ctypes.addressof(pointer), 0)
        _check_result(driver.cuLaunchKernel(self._function, *launch_arguments))
