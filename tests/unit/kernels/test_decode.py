"""Tests decode.cu without a GPU: compiles it with NVRTC, and runs it on emulated primitives."""

import ctypes
import shutil
import subprocess
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from suffice_kernels import decode as decode_module
from suffice_kernels.decode import (
    HEAD_SIZES,
    PTX_TYPES,
    SOURCE_PATH,
    allocate_workspace,
    build_macros,
    decode,
)
from suffice_kernels.decode_validation import TOLERANCE, DecodeTestCase
from suffice_kernels.nvrtc import compile_cubin

SINKS = torch.linspace(-9, 1, 20)
COMPILER_FLAGS = "-std=c++17 -O1 -fno-strict-aliasing -fno-gnu-unique -shared -fPIC"
MAX_ACTIVE_BLOCKS = 24
PAGE_SIZE = 32


@pytest.mark.parametrize("compute_capability", [80, 90])
@pytest.mark.parametrize("dtype", PTX_TYPES)
@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_kernel_compiles_without_register_spills(head_size, dtype, compute_capability):
    cubin, log = compile_cubin(SOURCE_PATH, build_macros(head_size, dtype), compute_capability)
    assert cubin.startswith(b"\x7fELF")
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log


@pytest.fixture(scope="module")
def emulated_kernel(tmp_path_factory):
    """Make `decode` launch a CPU build of decode.cu that uses this directory's primitives.cuh."""
    if not shutil.which("g++"):
        pytest.skip("requires g++")
    build_directory = tmp_path_factory.mktemp("emulated")
    shutil.copy(Path(__file__).with_name("primitives.cuh"), build_directory)
    source_path = build_directory / "decode.cpp"
    source_path.write_text(SOURCE_PATH.read_text() + "DEFINE_LAUNCH_KERNEL\n")

    @cache
    def load_emulated_kernel(head_size, dtype, device):
        library_path = build_directory / f"{head_size}{PTX_TYPES[dtype]}.so"
        defines = [f"-D{name}={value}" for name, value in build_macros(head_size, dtype).items()]
        command = ["g++", *COMPILER_FLAGS.split(), *defines, source_path, "-o", library_path]
        subprocess.run(command, check=True)

        def launch_kernel(grid, arguments):
            ctypes.CDLL(library_path).launch_kernel(*grid, ctypes.byref(arguments))

        kernel = SimpleNamespace(launch=launch_kernel, max_active_blocks=MAX_ACTIVE_BLOCKS)
        return kernel, allocate_workspace(MAX_ACTIVE_BLOCKS, head_size, device)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decode_module, "_load_kernel", load_emulated_kernel)
        yield


@pytest.mark.parametrize(
    ("head_size", "dtype"), [(64, torch.bfloat16), (96, torch.float16), (128, torch.bfloat16)]
)
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([0, 1, 421], {}),
        ([17, 150, 16, 0, 3, 40, 9], {"sinks": SINKS}),
        ([300, 20], {"window": 141, "sinks": SINKS, "shifted": True}),
        ([0, 50], {"shifted": True}),
        ([2] * 33 + [260, 0], {}),
    ],
    ids=["kv_splits", "sinks", "window", "shifted", "large_batch"],
)
def test_emulated_kernel_matches_the_reference(emulated_kernel, head_size, dtype, lengths, options):
    case = DecodeTestCase.from_lengths(lengths, 20, 2, head_size, dtype, "cpu", PAGE_SIZE)
    for row, length in enumerate(lengths):  # Slots beyond `length` must not affect the output.
        for slot in range(length, case.page_table.shape[1] * PAGE_SIZE):
            case.kv_cache[case.page_table[row, slot // PAGE_SIZE], :, slot % PAGE_SIZE] = torch.nan
    output = decode(*case.inputs, **options)
    assert case.compute_error(output, len(lengths), **options) < TOLERANCE
    _, workspace = decode_module._load_kernel(head_size, dtype, output.device)
    assert (workspace == -1).all()
    incorrect_options = options | {"shifted": not options.get("shifted")}
    assert case.compute_error(output, **incorrect_options) > 10 * TOLERANCE


@pytest.mark.parametrize(
    ("head_size", "page_size", "message"), [(80, 16, "head size is 80"), (64, 8, "multiple of 16")]
)
def test_unsupported_head_size_or_page_size_is_rejected(head_size, page_size, message):
    case = DecodeTestCase.from_lengths([5], 4, 2, head_size, torch.bfloat16, "cpu", page_size)
    with pytest.raises(ValueError, match=message):
        decode(*case.inputs)
