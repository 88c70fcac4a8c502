"""The logits processor that generates statements, with one implementation per vLLM model runner."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcRequestState
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor as V2Interface

from suffice_engine.circuit.statement import Statement, get_statement, has_attribution_flag
from suffice_engine.circuit.token_forcing import MAX_DELIMITER_OFFSET, TokenForcer, TokenHistory
from suffice_engine.core.tokenizer_adapter import detect_single_token_adapter

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.config import VllmConfig
    from vllm.v1.sample.logits_processor import BatchUpdate

if find_spec("vllm.v1.sample.logits_processor"):
    from vllm.v1.sample.logits_processor import LogitsProcessor as V1Interface
    from vllm.v1.sample.logits_processor.builtin import process_dict_updates
else:  # vLLM 0.36 has no V1 model runner.
    V1Interface = object


class StatementProcessor:
    """The logic that the V1 and V2 processors share."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        self._model_config = vllm_config.model_config
        self._device = device
        self.attribution_rows: list[int] = []
        """The batch rows of the most recent step whose requests have the attribution flag."""

    @cached_property
    def _token_forcer(self) -> TokenForcer:
        """Built on first use, because it decodes the whole vocabulary."""
        tokenizer = cached_tokenizer_from_config(self._model_config)
        tokenizer_adapter = detect_single_token_adapter(tokenizer)
        if tokenizer_adapter is None:
            raise ValueError("statements require reasoning delimiters that are single tokens")
        return TokenForcer(
            tokenizer_adapter, len(tokenizer), self._model_config.get_vocab_size(), self._device
        )

    def copy_to_device(self, values: list[int] | list[list[int]]) -> Tensor:
        return async_tensor_h2d(values, device=self._device, dtype=torch.long)

    def _apply_statements(
        self,
        logits: Tensor,
        row_statements: Iterable[tuple[int, Statement]],
        read_history: Callable[[list[int], Tensor, int], TokenHistory],
    ) -> Tensor:
        """Force tokens in `logits` in place, batching the rows that have equal statements.

        `read_history` takes the rows, the same rows as a tensor, and the window size.
        """
        rows_by_statement = defaultdict(list)
        for row, statement in row_statements:
            rows_by_statement[statement].append(row)
        for statement, rows in rows_by_statement.items():
            index = self.copy_to_device(rows)
            history = read_history(rows, index, self._token_forcer.compute_window_size(statement))
            logits[index] = self._token_forcer.force_tokens(statement, logits[index], history)
        return logits


@dataclass
class _V1RequestState:
    statement: Statement
    prompt_suffix: list[int]
    output_tokens: list[int]
    """A reference to the list that vLLM appends to."""
    delimiter_flags: Tensor


class V1StatementProcessor(StatementProcessor, V1Interface):
    """The processor for the V1 model runner, which keeps tokens in Python lists."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device, is_pin_memory: bool) -> None:
        super().__init__(vllm_config, device)
        self._states_by_row: dict[int, _V1RequestState] = {}
        self._attribution_flags: dict[int, bool] = {}

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        process_dict_updates(self._states_by_row, batch_update, self._create_request_state)
        process_dict_updates(
            self._attribution_flags,
            batch_update,
            lambda sampling_params, *_: has_attribution_flag(sampling_params) or None,
        )

    def apply(self, logits: Tensor) -> Tensor:
        self.attribution_rows = list(self._attribution_flags)
        row_statements = ((row, state.statement) for row, state in self._states_by_row.items())
        return self._apply_statements(logits, row_statements, self._read_history)

    def _create_request_state(
        self, sampling_params: SamplingParams, prompt: list[int] | None, output_tokens: list[int]
    ) -> _V1RequestState | None:
        if (statement := get_statement(sampling_params)) is None:
            return None
        prompt_suffix = (prompt or [])[-MAX_DELIMITER_OFFSET:]
        delimiter_flags = self._token_forcer.detect_delimiters(
            self.copy_to_device([prompt_suffix + output_tokens]),
            self.copy_to_device([len(output_tokens)]),
        )
        return _V1RequestState(statement, prompt_suffix, output_tokens, delimiter_flags[0])

    def _read_history(self, rows: list[int], index: Tensor, window_size: int) -> TokenHistory:
        states = [self._states_by_row[row] for row in rows]
        padding = [0] * window_size
        recent_tokens = self.copy_to_device(
            [
                (padding + state.prompt_suffix + state.output_tokens[-window_size:])[-window_size:]
                for state in states
            ]
        )
        output_lengths = self.copy_to_device([len(state.output_tokens) for state in states])
        delimiter_flags = torch.stack([state.delimiter_flags for state in states])
        delimiter_flags |= self._token_forcer.detect_delimiters(recent_tokens, output_lengths)
        for state, row_flags in zip(states, delimiter_flags, strict=True):
            state.delimiter_flags = row_flags
        return TokenHistory(recent_tokens, output_lengths, delimiter_flags)


class V2StatementProcessor(StatementProcessor, V2Interface):
    """The processor for the V2 model runner, which keeps tokens on the device, by request slot."""

    def __init__(self, vllm_config: VllmConfig, req_states: LogitsProcRequestState) -> None:
        if vllm_config.speculative_config:
            raise ValueError("statements are not supported with speculative decoding")
        super().__init__(vllm_config, req_states.device)
        self._request_states = req_states
        self._statements_by_slot: dict[int, Statement] = {}
        self._staged_slots: list[int] = []
        self._attribution_slots: set[int] = set()
        self._delimiter_flags = torch.zeros(
            req_states.max_num_reqs, 2, dtype=torch.bool, device=self._device
        )

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        self._statements_by_slot.pop(req_idx, None)
        if statement := get_statement(sampling_params):
            self._statements_by_slot[req_idx] = statement
            self._staged_slots.append(req_idx)
        self._attribution_slots.discard(req_idx)
        if has_attribution_flag(sampling_params):
            self._attribution_slots.add(req_idx)
        return statement is not None or req_idx in self._attribution_slots

    def apply_staged_writes(self) -> None:
        states = self._request_states
        while self._staged_slots:
            slot = self._staged_slots.pop()
            prompt_length = int(states.prompt_len.np[slot])
            # After preemption, the prefill includes the tokens that were already generated.
            prefill_length = int(states.prefill_len.np[slot])
            first_column = max(0, prompt_length - MAX_DELIMITER_OFFSET)
            self._delimiter_flags[slot] = self._token_forcer.detect_delimiters(
                states.all_token_ids.gpu[slot : slot + 1, first_column:prefill_length],
                self.copy_to_device([prefill_length - prompt_length]),
            )[0]

    def apply(self, logits: Tensor, ctx: LogitsContext) -> Tensor:
        statements = self._statements_by_slot
        has_requests = statements or self._attribution_slots
        row_slots = list(enumerate(ctx.idx_mapping_np.tolist())) if has_requests else []
        self.attribution_rows = [row for row, slot in row_slots if slot in self._attribution_slots]
        row_statements = ((row, statements[slot]) for row, slot in row_slots if slot in statements)
        return self._apply_statements(logits, row_statements, partial(self._read_history, ctx))

    def _read_history(
        self, context: LogitsContext, rows: list[int], index: Tensor, window_size: int
    ) -> TokenHistory:
        states = self._request_states
        slots = context.expanded_idx_mapping[index].long()
        sequence_lengths = context.pos[index].long() + 1
        columns = sequence_lengths[:, None] + torch.arange(-window_size, 0, device=self._device)
        recent_tokens = states.all_token_ids.gpu[slots[:, None], columns.clamp(min=0)].long()
        recent_tokens = recent_tokens.masked_fill(columns < 0, 0)
        output_lengths = sequence_lengths - states.prompt_len.gpu[slots]
        delimiter_flags = self._delimiter_flags[slots]
        delimiter_flags |= self._token_forcer.detect_delimiters(recent_tokens, output_lengths)
        self._delimiter_flags[slots] = delimiter_flags
        return TokenHistory(recent_tokens, output_lengths, delimiter_flags)


class CircuitProcessor(V2Interface, V1Interface):
    """Constructs the processor for the model runner that calls it.

    One class must serve both runners, because vLLM selects the runner after it parses the flags.
    """

    def __new__(cls, vllm_config: VllmConfig, *runner_args: Any) -> Any:
        processor_class = V2StatementProcessor if len(runner_args) == 1 else V1StatementProcessor
        return processor_class(vllm_config, *runner_args)

    @classmethod
    def validate_params(cls, sampling_params: SamplingParams) -> None:
        get_statement(sampling_params)
