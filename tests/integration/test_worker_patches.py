"""Tests the vLLM patches and the FROST model loader that the workers install."""

from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from vllm.config import LoadConfig
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model_loader

from suffice_engine.errors import SufficeError
from suffice_engine.vllm.patches.attention_sinks import patch_attention_sinks
from suffice_engine.vllm.patches.cpu_linear import disable_onednn
from suffice_engine.vllm.patches.cpu_sampler import patch_token_ranks
from suffice_engine.vllm.worker.frost_loading import _merge_checkpoint

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "support" / "version1" / "frost"


def test_attention_patch_adds_one_to_the_denominator_and_is_reverted(monkeypatch):
    def fake_init(self, num_heads, sinks=None):
        torch.nn.Module.__init__(self)
        self.impl = SimpleNamespace(sinks=sinks)

    with patch_attention_sinks():  # Checks the real constructor's signature.
        pass
    monkeypatch.setattr(Attention, "__init__", fake_init)
    with patch_attention_sinks():
        default_layer, learned_layer = Attention(2), Attention(2, sinks=torch.empty(2))
        learned_layer.impl.sinks.copy_(torch.tensor([2.0, 3.0]).log())  # As weight loading does.
    assert default_layer.impl.sinks.exp().tolist() == [1, 1]
    assert learned_layer.impl.sinks.exp().tolist() == pytest.approx([3, 4])
    assert Attention.__init__ is fake_init


def test_attention_patch_rejects_a_changed_signature(monkeypatch):
    monkeypatch.setattr(Attention, "__init__", lambda self, config: None)
    with pytest.raises(SufficeError, match=r"Attention\.__init__"), patch_attention_sinks():
        pass


def test_onednn_patch_rejects_a_missing_attribute(monkeypatch):
    monkeypatch.delattr(getattr(utils, "cpu_ops", utils.ops), "_supports_onednn")
    with pytest.raises(SufficeError, match="_supports_onednn"), disable_onednn():
        pass


@pytest.mark.skipif(not find_spec("vllm.v1.sample.sampler"), reason="requires the V1 sampler")
def test_rank_patch_counts_ties_and_rejects_a_changed_signature(monkeypatch):
    from vllm.v1.sample import sampler

    with monkeypatch.context() as patch:
        patch.setattr(sampler, "batched_count_greater_than", lambda logprobs: None)
        with pytest.raises(SufficeError, match="batched_count_greater_than"):
            patch_token_ranks()
    original = sampler.batched_count_greater_than
    monkeypatch.setattr(sampler, "batched_count_greater_than", original)  # Restored on teardown.
    patch_token_ranks()
    assert sampler.batched_count_greater_than is not original
    logprobs = torch.tensor([[-1.0, -2.0, -2.0, -3.0]])
    assert sampler.batched_count_greater_than(logprobs, logprobs[:, 1:2]).tolist() == [3]


def build_vllm_config(load_format):
    model_config = SimpleNamespace(model="frost-base", revision=None)
    load_config = LoadConfig(load_format=load_format)
    return SimpleNamespace(model_config=model_config, load_config=load_config)


@pytest.mark.parametrize("load_format", ["auto", "safetensors"])
def test_frost_loader_merges_lora_factors_and_restores_the_load_format(monkeypatch, load_format):
    monkeypatch.chdir(FIXTURE_DIRECTORY)
    config = build_vllm_config(load_format)
    with _merge_checkpoint(config, "checkpoint"):
        loader = get_model_loader(config.load_config)
        weights = dict(loader.get_all_weights(config.model_config, torch.nn.Module()))
    assert config.load_config.load_format == load_format
    layer_name, factors = "model.layers.0.mlp.up_proj", load_file("checkpoint/frost.safetensors")
    update = weights[f"{layer_name}.weight"].clone()
    update -= load_file("frost-base/model.safetensors")[f"{layer_name}.weight"]
    expected = 2 * factors[f"{layer_name}.lora_B"] @ factors[f"{layer_name}.lora_A"]
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(update, expected)


def test_frost_loader_rejects_formats_and_loads_that_skip_the_merge(monkeypatch):
    monkeypatch.chdir(FIXTURE_DIRECTORY)
    for load_format, message in (("dummy", "--load-format dummy"), ("auto", "no base weight")):
        config = build_vllm_config(load_format)
        with pytest.raises(SufficeError, match=message), _merge_checkpoint(config, "checkpoint"):
            pass
