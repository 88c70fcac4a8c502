"""Wraps the model runner's sample method so that it returns logit attributions.

The attributions overwrite the last columns of a step's logprob tensors, so they reach the API
process in the device-to-host copy that vLLM already makes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from suffice_engine.circuit.attribution import LogitAttributionHooks
from suffice_engine.circuit.statement import PROBE_LOGPROB_COUNT, encode_layer_id
from suffice_engine.errors import SufficeError
from suffice_engine.vllm.patches.base import check_attribute, replace_attribute
from suffice_engine.vllm.processors import StatementProcessor

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import GrammarOutput
    from vllm.v1.outputs import LogprobsTensors
    from vllm.v1.outputs import SamplerOutput as V1SamplerOutput
    from vllm.v1.spec_decode.metadata import SpecDecodeMetadata
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner as V2ModelRunner
    from vllm.v1.worker.gpu.sample.output import SamplerOutput as V2SamplerOutput
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner as V1ModelRunner

type ModelRunner = V1ModelRunner | V2ModelRunner

V1_SAMPLE_PARAMETERS = ("logits", "spec_decode_metadata")
V2_SAMPLE_PARAMETERS = ("hidden_states", "input_batch", "grammar_output")


def patch_sample_method(
    runner: ModelRunner, hooks: LogitAttributionHooks, layers: Sequence[int]
) -> None:
    """Make `runner` return the attributions of `layers` to requests with the attribution flag."""
    if hasattr(runner, "_sample"):
        _patch_v1_runner(runner, hooks, layers)
    else:
        _patch_v2_runner(runner, hooks, layers)


def _patch_v1_runner(
    runner: V1ModelRunner, hooks: LogitAttributionHooks, layers: Sequence[int]
) -> None:
    check_attribute(runner, "query_start_loc")
    writer = _AttributionWriter(runner.input_batch.logitsprocs.all, hooks, layers)
    original_sample = runner._sample

    def sample_with_attributions(
        logits: Tensor | None, spec_decode_metadata: SpecDecodeMetadata | None
    ) -> V1SamplerOutput:
        writer.reset_rows()
        output = original_sample(logits, spec_decode_metadata)
        writer.write_attributions(
            output.logprobs_tensors, lambda rows: runner.query_start_loc.gpu[rows + 1] - 1
        )
        return output

    replace_attribute(runner, "_sample", sample_with_attributions, V1_SAMPLE_PARAMETERS)


def _patch_v2_runner(
    runner: V2ModelRunner, hooks: LogitAttributionHooks, layers: Sequence[int]
) -> None:
    check_attribute(runner, "sample")
    check_attribute(runner.sampler, "logits_processors")
    writer = _AttributionWriter(runner.sampler.logits_processors, hooks, layers)
    original_sample = runner.sample

    def sample_with_attributions(
        hidden_states: Tensor, input_batch: InputBatch, grammar_output: GrammarOutput | None
    ) -> tuple[V2SamplerOutput, Tensor, Tensor]:
        writer.reset_rows()
        outputs = original_sample(hidden_states, input_batch, grammar_output)
        writer.write_attributions(
            outputs[0].logprobs_tensors, lambda rows: input_batch.logits_indices[rows]
        )
        return outputs

    replace_attribute(runner, "sample", sample_with_attributions, V2_SAMPLE_PARAMETERS)


class _AttributionWriter:
    """Writes attributions to the logprob rows that the statement processor selected."""

    def __init__(
        self, processors: Iterable[object], hooks: LogitAttributionHooks, layers: Sequence[int]
    ) -> None:
        matches = [
            processor for processor in processors if isinstance(processor, StatementProcessor)
        ]
        if not matches:
            raise SufficeError("--watch requires CircuitProcessor, which the runner did not load")
        self._processor = matches[0]
        self._hooks = hooks
        self._layer_ids = self._processor.copy_to_device(list(map(encode_layer_id, layers)))
        first_column = 1 + PROBE_LOGPROB_COUNT  # Column 0 is the sampled token.
        self._columns = slice(first_column, first_column + len(layers))

    def reset_rows(self) -> None:
        """Call before sampling, since vLLM can skip the processor in a step."""
        self._processor.attribution_rows = []

    def write_attributions(
        self, logprobs: LogprobsTensors | None, get_positions: Callable[[Tensor], Tensor]
    ) -> None:
        """`get_positions` maps batch rows to the index of their last token in the forward pass."""
        selected_rows = self._processor.attribution_rows
        if not selected_rows or logprobs is None or logprobs.logprobs.shape[1] < self._columns.stop:
            return
        rows = self._processor.copy_to_device(selected_rows)
        token_ids = logprobs.logprob_token_ids
        token_ids[rows, self._columns] = self._layer_ids.to(token_ids.dtype)
        attributions = self._hooks.read_attributions(get_positions(rows).long())
        logprobs.logprobs[rows, self._columns] = attributions
