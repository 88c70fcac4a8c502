"""Delivers a request's outputs to a callback instead of its RequestOutputCollector."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vllm import RequestOutput
from vllm.v1.engine.output_processor import RequestOutputCollector

from suffice_engine.vllm.patches.base import check_attribute


def check_output_collector() -> None:
    check_attribute(RequestOutputCollector, "put", ("self", "output"))


@contextmanager
def redirect_outputs(
    collector: RequestOutputCollector, handle_output: Callable[[RequestOutput | Exception], None]
) -> Iterator[None]:
    """Pass each output to `handle_output`. RequestOutputCollector.put still buffers one."""
    collector.put = handle_output
    try:
        yield
    finally:
        del collector.put
