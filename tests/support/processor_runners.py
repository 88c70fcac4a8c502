"""Drives the logits processor through vLLM's batch types, as each model runner does."""

from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import torch
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, build_custom_logits_processors

from suffice_engine.vllm.circuit_flags import PROCESSOR_PATH

CPU = torch.device("cpu")
LOGPROB_COLUMN_COUNT = 8
_SLOT_COUNT = 8
_MAX_SEQUENCE_LENGTH = 1024


class _FakeRunner:
    def _sample_batch(self):
        """Run the processor on `self.batch`, and return a sampler output that is filled with 1."""
        logits = torch.stack([request.compute_logits() for request in self.batch])
        self.apply_processor(self.batch, logits)
        logprobs = torch.ones(len(self.batch), LOGPROB_COLUMN_COUNT)
        tensors = LogprobsTensors(logprobs.int(), logprobs, torch.ones(len(self.batch)))
        return SimpleNamespace(logprobs_tensors=tensors)


class FakeV1Runner(_FakeRunner):
    def __init__(self, vllm_config):
        from vllm.v1.sample.logits_processor import _load_custom_logitsprocs

        self.processor = _load_custom_logitsprocs([PROCESSOR_PATH])[0](vllm_config, CPU, False)
        self.processors = [object(), self.processor]
        self.input_batch = SimpleNamespace(logitsprocs=SimpleNamespace(all=self.processors))
        self.query_start_loc = SimpleNamespace(gpu=None)
        self._rows = []

    def apply_processor(self, requests, logits):
        """Replace the requests that left the batch, then swap rows into the order of `requests`."""
        from vllm.v1.sample.logits_processor import BatchUpdate, MoveDirectionality

        rows, added, moved = self._rows[: len(requests)], [], []
        rows += [None] * (len(requests) - len(rows))
        for row, previous_request in enumerate(rows):
            if previous_request not in requests:
                request = rows[row] = next(request for request in requests if request not in rows)
                added.append((row, request.sampling_params, request.prompt, request.output_tokens))
        for row, request in enumerate(requests):
            if (current_row := rows.index(request)) != row:
                rows[row], rows[current_row] = rows[current_row], rows[row]
                moved.append((row, current_row, MoveDirectionality.SWAP))
        removed, self._rows = range(len(rows), len(self._rows)), rows
        self.processor.update_state(BatchUpdate(len(rows), removed, added, moved))
        return self.processor.apply(logits)

    def run_sampler(self, requests, last_token_indices):
        """Call the sample method, which may be patched, and return its logprob tensors."""
        self.batch = requests
        self.query_start_loc.gpu = torch.tensor([0, *(index + 1 for index in last_token_indices)])
        return self._sample(None, None).logprobs_tensors

    def _sample(self, logits, spec_decode_metadata):
        return self._sample_batch()


class FakeV2Runner(_FakeRunner):
    def __init__(self, vllm_config):
        def allocate_buffer(*shape):
            tensor = torch.zeros(shape, dtype=torch.int32)
            return SimpleNamespace(gpu=tensor, np=tensor.numpy())

        self._states = SimpleNamespace(
            device=CPU,
            max_num_reqs=_SLOT_COUNT,
            vocab_size=vllm_config.model_config.get_vocab_size(),
            all_token_ids=allocate_buffer(_SLOT_COUNT, _MAX_SEQUENCE_LENGTH),
            prompt_len=allocate_buffer(_SLOT_COUNT),
            prefill_len=allocate_buffer(_SLOT_COUNT),
            total_len=allocate_buffer(_SLOT_COUNT),
        )
        (self.processor,) = build_custom_logits_processors(
            vllm_config, self._states, False, [PROCESSOR_PATH]
        )
        self.processors = [object(), self.processor]
        self.sampler = SimpleNamespace(logits_processors=self.processors)
        self._slots = {}

    def apply_processor(self, requests, logits):
        """Free the slots of requests that left the batch, and add new ones to the lowest slots."""
        self._slots = {
            request: slot for request, slot in self._slots.items() if request in requests
        }
        sequences = [request.prompt + request.output_tokens for request in requests]
        for request, tokens in zip(requests, sequences, strict=True):
            if request not in self._slots:
                slot = self._slots[request] = min({*range(_SLOT_COUNT)} - {*self._slots.values()})
                self._states.prompt_len.np[slot] = len(request.prompt)
                self._states.prefill_len.np[slot] = len(tokens)
                self.processor.add_request(slot, request.sampling_params)
            self._states.all_token_ids.np[self._slots[request], : len(tokens)] = tokens
        self.processor.apply_staged_writes()
        slots = np.array([self._slots[request] for request in requests], dtype=np.int32)
        lengths = np.array([len(tokens) for tokens in sequences])
        context = LogitsContext(
            expanded_idx_mapping=torch.from_numpy(slots),
            idx_mapping=torch.from_numpy(slots),
            idx_mapping_np=slots,
            expanded_local_pos=torch.zeros(len(slots), dtype=torch.int32),
            input_ids=torch.tensor([tokens[-1] for tokens in sequences]),
            pos=torch.from_numpy(lengths - 1),
            seq_lens_upper_bound_np=lengths,
        )
        return self.processor.apply(logits, context)

    def run_sampler(self, requests, last_token_indices):
        """Call the sample method, which may be patched, and return its logprob tensors."""
        self.batch = requests
        input_batch = SimpleNamespace(logits_indices=torch.tensor(last_token_indices))
        return self.sample(None, input_batch, None)[0].logprobs_tensors

    def sample(self, hidden_states, input_batch, grammar_output):
        return self._sample_batch(), None, None


HAS_V1_RUNNER = find_spec("vllm.v1.sample.logits_processor") is not None
FAKE_RUNNER_CLASSES = [FakeV1Runner, FakeV2Runner] if HAS_V1_RUNNER else [FakeV2Runner]
