"""Tests the V1 and V2 logits processors with a fake model on CPU tensors."""

import inspect
import random
import re
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from vllm import SamplingParams

from suffice_engine.circuit.statement import (
    ATTRIBUTION_KEY,
    PROBE_STATEMENT,
    STATEMENT_KEY,
    STATEMENT_PROMPT,
    Statement,
    encode_layer_id,
)
from suffice_engine.errors import SufficeError
from suffice_engine.vllm import processors
from suffice_engine.vllm.patches import model_runner
from tests.support.processor_runners import (
    FAKE_RUNNER_CLASSES,
    HAS_V1_RUNNER,
    LOGPROB_COLUMN_COUNT,
    FakeV2Runner,
)

INLINE_STATEMENT = Statement(cue=STATEMENT_PROMPT, doubts="", period=64, threshold=3)
PARAGRAPH = (
    "Let us go over the numbers in the problem one more time, "
    "and see that each step of the work holds.\n\n"
)
PADDING_TOKEN_COUNT = 3
GREEDY_LOGIT = 20


class ReducedTokenizer:
    """SmolLM3's tokenizer, restricted to the tokens without words and those of `texts`.

    It keeps the real tokens that merge a brace with adjacent punctuation. Its logits are about 20
    times smaller than those of the full vocabulary.
    """

    all_special_ids = ()

    def __init__(self, texts):
        path = hf_hub_download("HuggingFaceTB/SmolLM3-3B", "tokenizer.json")
        self._tokenizer = Tokenizer.from_file(path)
        # In byte-level BPE, U+0120 is a space and U+010A is a newline.
        wordless_pattern = re.compile(r".|[!-@\[-`{-~\u0120\u010a]+")
        vocabulary = self._tokenizer.get_vocab()
        token_ids = {
            index for text, index in vocabulary.items() if wordless_pattern.fullmatch(text)
        }
        token_ids.update(*map(self._encode_original, texts))
        self._original_ids = sorted(token_ids)
        self._reduced_ids = {original: index for index, original in enumerate(self._original_ids)}

    def __len__(self):
        return len(self._original_ids)

    def get_vocab(self):
        return {
            self._tokenizer.id_to_token(token): index for token, index in self._reduced_ids.items()
        }

    def get_added_vocab(self):
        added_ids = self._tokenizer.get_added_tokens_decoder().keys() & self._reduced_ids.keys()
        return {self._tokenizer.id_to_token(token): self._reduced_ids[token] for token in added_ids}

    def encode(self, text, add_special_tokens=False):
        return [self._reduced_ids[token] for token in self._encode_original(text)]

    def decode(self, tokens, skip_special_tokens=False):
        original_ids = [self._original_ids[token] for token in tokens]
        return self._tokenizer.decode(original_ids, skip_special_tokens=False)

    def _encode_original(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False).ids


class FakeRequest:
    """A request whose model repeats PARAGRAPH.

    `answers` has an (answer, stop margin) pair for each statement; the last pair repeats.
    """

    def __init__(self, tokenizer, statement, answers, prompt="Hi\n<think>\n"):
        self._tokenizer, self._answers = tokenizer, answers
        self._paragraph_tokens = tokenizer.encode(PARAGRAPH)
        self.sampling_params = SamplingParams(extra_args=statement and statement.extra_args())
        self.prompt, self.output_tokens = tokenizer.encode(prompt), []

    @property
    def text(self):
        return self._tokenizer.decode(self.output_tokens)

    def compute_logits(self):
        encode = self._tokenizer.encode
        logits = torch.zeros(len(self._tokenizer) + PADDING_TOKEN_COUNT)
        text = self._tokenizer.decode(self.prompt + self.output_tokens)
        statement_count = text.count(STATEMENT_PROMPT)
        completion = text.rpartition(STATEMENT_PROMPT)[2]
        answer, margin = self._answers[min(statement_count, len(self._answers)) - 1]
        sentence = answer + "}.\n\n"
        if statement_count and completion == answer + "}.\n":
            logits[encode("</think>")] = GREEDY_LOGIT + margin
            next_token = encode("But")[0]
        elif statement_count and sentence.startswith(completion):
            next_token = encode(sentence.removeprefix(completion))[0]
        else:
            paragraph_index = len(self.output_tokens) % len(self._paragraph_tokens)
            next_token = self._paragraph_tokens[paragraph_index]
        logits[next_token] = GREEDY_LOGIT
        return logits


@pytest.fixture(scope="module")
def tokenizer():
    words = ["Hi", "Hm", "Hmm", "Wait", "But", "\\frac", "<think>", "</think>"]
    return ReducedTokenizer([PARAGRAPH, STATEMENT_PROMPT, "What does mean to you here?", *words])


@pytest.fixture
def vllm_config(tokenizer, monkeypatch):
    monkeypatch.setattr(processors, "cached_tokenizer_from_config", lambda _: tokenizer)
    model_config = SimpleNamespace(get_vocab_size=lambda: len(tokenizer) + PADDING_TOKEN_COUNT)
    return SimpleNamespace(model_config=model_config, speculative_config=None)


@pytest.fixture(params=FAKE_RUNNER_CLASSES)
def runner(request, vllm_config):
    return request.param(vllm_config)


def generate_tokens(runner, requests, output_length):
    """Decode greedily. Each step reorders the batch and preempts a third of the requests."""
    rng = random.Random(0)
    while pending := [
        request for request in requests if len(request.output_tokens) < output_length
    ]:
        batch = rng.sample(pending, len(pending) - len(pending) // 3)
        raw_logits = torch.stack([request.compute_logits() for request in batch])
        processed_logits = runner.apply_processor(batch, raw_logits.clone())
        for request, raw_row, processed_row in zip(
            batch, raw_logits, processed_logits, strict=True
        ):
            assert request.sampling_params.extra_args or torch.equal(raw_row, processed_row)
            request.output_tokens.append(int(processed_row.argmax()))


def test_inline_statements_repeat_until_the_margin_reaches_the_threshold(runner, tokenizer):
    reasoning = FakeRequest(tokenizer, INLINE_STATEMENT, [("7", 2), ("\\frac{1}{2}", 4)])
    baseline = FakeRequest(tokenizer, None, [("7", 9)])
    answering, not_reasoning = (
        FakeRequest(tokenizer, INLINE_STATEMENT, [("7", 9)], prompt)
        for prompt in ("Hi<think>\n\n</think>\n", "What does <think> mean to you here?")
    )
    generate_tokens(runner, [reasoning, baseline, answering, not_reasoning], 290)

    prefix, rejected, accepted = reasoning.text.split("\n\n" + STATEMENT_PROMPT)
    assert 64 <= len(tokenizer.encode(prefix)) < 64 + 24
    assert rejected.startswith("7}.\nWait")
    assert len(tokenizer.encode(STATEMENT_PROMPT + rejected)) >= 63
    assert accepted.startswith("\\frac{1}{2}}.\n</think>") and len(tokenizer.encode(accepted)) > 100
    assert baseline.text == answering.text == not_reasoning.text
    assert STATEMENT_PROMPT not in baseline.text


def test_inline_statement_starts_only_at_a_reflection_keyword(runner, tokenizer):
    no_keywords, matching, non_matching = (
        FakeRequest(tokenizer, INLINE_STATEMENT.model_copy(update={"doubts": keywords}), [("7", 9)])
        for keywords in ("", "Hmm " + PARAGRAPH.split()[0], "Hmm Wait")
    )
    generate_tokens(runner, [no_keywords, matching, non_matching], 120)
    assert matching.text == no_keywords.text
    assert STATEMENT_PROMPT + "7}.\n</think>" in matching.text
    assert non_matching.text.count(PARAGRAPH) >= 4 and "So" not in non_matching.text


def test_probe_ends_reasoning_after_its_answer_regardless_of_the_margin(runner, tokenizer):
    answers = ["42", "\\frac{1}{2}", "(1, 2)", "x^{2^{3}}"]
    probes = [
        FakeRequest(tokenizer, PROBE_STATEMENT, [(answer, -9)], f"Hm.\n\n{STATEMENT_PROMPT}")
        for answer in answers
    ]
    overlong_probe = FakeRequest(tokenizer, PROBE_STATEMENT, [("1 + " * 30, 9)], STATEMENT_PROMPT)
    generate_tokens(runner, [*probes, overlong_probe], 24)
    for answer, probe in zip(answers, probes, strict=True):
        assert probe.text.startswith(answer + "}.\n</think>")
    assert "</think>" not in overlong_probe.text


def test_masked_token_is_not_forced(runner, tokenizer):
    probe = FakeRequest(tokenizer, PROBE_STATEMENT, [("4", 9)], STATEMENT_PROMPT)
    probe.output_tokens += tokenizer.encode("4}.\n")
    logits = probe.compute_logits()[None]
    logits[0, tokenizer.encode("</think>")] = -torch.inf
    assert torch.equal(runner.apply_processor([probe], logits.clone()), logits)


def test_validate_params_rejects_invalid_statement_settings():
    with pytest.raises(ValueError, match="period"):
        processors.CircuitProcessor.validate_params(
            SamplingParams(extra_args={STATEMENT_KEY: {"period": 1}})
        )


def test_attributions_are_written_only_to_flagged_rows(runner, tokenizer):
    batch = [
        FakeRequest(tokenizer, statement, [("4", 9)], STATEMENT_PROMPT)
        for statement in (PROBE_STATEMENT, None, INLINE_STATEMENT)
    ]
    batch[1].sampling_params.extra_args = {ATTRIBUTION_KEY: True}
    hooks = SimpleNamespace(
        read_attributions=lambda positions: positions[:, None] + torch.tensor([0.25, 0.5])
    )
    model_runner.patch_sample_method(runner, hooks, [30, 35])

    token_ids, values, *_ = runner.run_sampler(batch, last_token_indices=[0, 9, 10])
    unchanged_columns = [1] * (LOGPROB_COLUMN_COUNT - 2)
    assert token_ids[1].tolist() == [*unchanged_columns, encode_layer_id(30), encode_layer_id(35)]
    assert values[1].tolist() == [*unchanged_columns, 9.25, 9.5]
    assert (token_ids[[0, 2]] == 1).all() and (values[[0, 2]] == 1).all()


def test_patch_rejects_a_sample_method_with_different_parameters(runner):
    method_name = "sample" if isinstance(runner, FakeV2Runner) else "_sample"
    setattr(runner, method_name, lambda renamed_parameter: None)
    with pytest.raises(SufficeError, match=f"unsupported vLLM build: .*{method_name} has param"):
        model_runner.patch_sample_method(runner, None, [0])


def test_patch_rejects_a_runner_without_the_processor(runner):
    runner.processors.remove(runner.processor)
    with pytest.raises(SufficeError, match="requires CircuitProcessor"):
        model_runner.patch_sample_method(runner, None, [0])


def test_patch_matches_the_sample_methods_of_the_installed_vllm():
    methods = [("gpu.model_runner", "sample", model_runner.V2_SAMPLE_PARAMETERS)]
    if HAS_V1_RUNNER:
        methods.append(("gpu_model_runner", "_sample", model_runner.V1_SAMPLE_PARAMETERS))
    for module_name, method_name, expected_parameters in methods:
        runner_class = import_module(f"vllm.v1.worker.{module_name}").GPUModelRunner
        signature = inspect.signature(getattr(runner_class, method_name))
        assert list(signature.parameters) == ["self", *expected_parameters]
