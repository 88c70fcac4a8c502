"""Runs the GPU kernel benchmark and formats its results."""

from collections.abc import Iterator

import torch

from suffice_analysis.evaluation.table import format_table
from suffice_engine.errors import SufficeError


def generate_kernel_report() -> Iterator[str]:
    """Yield each section of the report as soon as it is measured."""
    if not torch.cuda.is_available():
        raise SufficeError("the kernel benchmark requires a CUDA device, but PyTorch detects none")
    from suffice_kernels.benchmark import decoding, training

    bandwidth = decoding.measure_copy_bandwidth()
    environment = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    yield f"{environment}; copy bandwidth {bandwidth / 1e9:.2f} TB/s."
    try:
        decoding.check_decode_variants()
        yield "Every head size, dtype and variant of the decode kernel matches the reference."
        yield f"Forward and backward:\n{format_table(training.benchmark_training())}"
        for title, shapes in (
            ("Decode, uniform batches", decoding.build_uniform_shapes()),
            ("Decode, ragged batches", decoding.build_ragged_shapes()),
        ):
            yield f"{title}:\n{format_table(decoding.benchmark_decode(shapes, bandwidth))}"
    except ArithmeticError as error:  # Raised by check_tolerance.
        raise SufficeError(str(error)) from None
