"""Tests `suffice frost` on small random models with the FROST paper's architectures."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from suffice.main import main
from suffice_analysis.frost.examples import IGNORE_INDEX, load_examples
from suffice_analysis.frost.training import TrainingConfig, train_checkpoint
from suffice_analysis.frost.variants import load_variant, register_eager_variant
from suffice_engine.errors import SufficeError
from suffice_engine.frost.checkpoint import Checkpoint
from suffice_server.configuration import ServerConfig
from suffice_server.launcher import configure_server
from tests.support.checkpoint import write_checkpoint, write_weights
from tests.support.docs import read_code_blocks
from tests.support.frost import run_frost_command, write_examples

MODEL_CONFIGS = {
    "phi3": {},
    "mistral": {"sliding_window": 12},
    "gpt_oss": {"sliding_window": 12, "num_local_experts": 2, "num_experts_per_tok": 1},
}
VERSION1_DIRECTORY = Path(__file__).parents[1] / "support" / "version1" / "frost"


@pytest.fixture(scope="module", autouse=True)
def single_thread():
    """On tensors this small, OpenMP synchronization costs more than the computation."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def get_base_model(tmp_path_factory):
    """A function that returns the directory of a read-only random model of a given type."""

    @cache
    def write_base_model(model_type):
        directory = write_checkpoint(tmp_path_factory.mktemp("base"), "r1")
        config = {"dtype": "float32", "num_hidden_layers": 2, "num_key_value_heads": 1}
        return write_weights(directory, model_type, **config, **MODEL_CONFIGS[model_type])

    return write_base_model


@pytest.fixture
def examples_path(tmp_path):
    return write_examples(tmp_path)


def read_losses(checkpoint_directory):
    return torch.load(checkpoint_directory / "training.pt")["losses"]


@torch.inference_mode()
def compute_checkpoint_loss(checkpoint_directory, examples_path):
    """Return the mean loss per target token of the merged checkpoint."""
    variant = load_variant(str(checkpoint_directory))
    examples = [example.encode(variant.tokenizer) for example in load_examples(str(examples_path))]
    target_count = sum(label != IGNORE_INDEX for example in examples for label in example.labels)
    return sum(
        variant.model(
            torch.tensor([token_ids], device=variant.model.device),
            labels=torch.tensor([labels], device=variant.model.device),
            num_items_in_batch=target_count,
        ).loss.item()
        for token_ids, labels in examples
    )


@pytest.mark.parametrize("model_type", MODEL_CONFIGS)
@torch.inference_mode()
def test_fused_softmax1_matches_eager_with_and_without_padding(get_base_model, model_type):
    model = load_variant(str(get_base_model(model_type)), "softmax1").model
    input_ids, mask = torch.arange(20, 80).view(2, 30), torch.ones(2, 30, dtype=torch.long)
    mask[1, :9] = 0
    padded_logits = model(input_ids, mask).logits[1, 9:]
    torch.testing.assert_close(padded_logits, model(input_ids[1:, 9:]).logits[0], atol=1e-3, rtol=0)
    fused_logits = model(input_ids).logits
    model.set_attn_implementation(register_eager_variant("softmax1"))
    torch.testing.assert_close(fused_logits, model(input_ids).logits, atol=1e-3, rtol=0)
    model.set_attn_implementation("eager")
    softmax_logits = model(input_ids).logits
    assert (fused_logits - softmax_logits).abs().max() > 0.1
    model.set_attn_implementation(register_eager_variant("softmax"))
    torch.testing.assert_close(softmax_logits, model(input_ids).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "attention"),
    [
        ("phi3", "softmax1"),
        ("gpt_oss", "softmax1_shifted"),
        ("mistral", "entmax"),
        ("phi3", "sparsemax"),
    ],
)
def test_training_resumes_exactly_and_checkpoint_can_be_graded_and_inspected(
    tmp_path, get_base_model, examples_path, model_type, attention, capsys
):
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    command = ("train", get_base_model(model_type), examples_path, "--attention", attention)
    command += ("--batch", 4, "--learning-rate", 0.01)
    run_frost_command(*command, "-o", uninterrupted, "--steps", 4)
    run_frost_command(*command, "-o", resumed, "--steps", 3)
    losses = read_losses(uninterrupted)
    assert losses[3] < losses[0]
    assert compute_checkpoint_loss(resumed, examples_path) == pytest.approx(losses[3], rel=0.02)

    run_frost_command(*command, "-o", resumed, "--steps", 4)
    torch.testing.assert_close(
        load_file(resumed / "frost.safetensors"), load_file(uninterrupted / "frost.safetensors")
    )
    with pytest.raises(SystemExit, match="rank 8, not 4"):
        run_frost_command(*command, "-o", resumed, "--rank", 4)

    limits, plot_path = ("--max-thinking", 20, "--max-answer", 1), tmp_path / "plot.png"
    run_frost_command("grade", examples_path, resumed, *limits)
    run_frost_command("inspect", f"{examples_path}@:1", resumed, "-o", plot_path, *limits)
    rows = map(str.split, capsys.readouterr().out.splitlines())
    grade_row, inspect_row = (row for row in rows if attention in row)
    assert grade_row[2].endswith("/4")
    assert all(float(cell) > 0 for cell in inspect_row[2:])
    assert plot_path.read_bytes().startswith(b"\x89PNG")


def test_documented_commands_compare_base_control_and_tuned_models(
    tmp_path, get_base_model, examples_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(examples_path, "problems.jsonl")
    base_model = str(get_base_model("gpt_oss"))
    for name, value in {"MODEL": base_model, "STEPS": "1", "MAX_TOKENS": "4"}.items():
        monkeypatch.setenv(name, value)
    (script,) = read_code_blocks("docs/frost.md", "sh")
    for line in script.splitlines():
        program, *arguments = shlex.split(os.path.expandvars(line))
        assert program == "suffice"
        main(arguments)
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    base, control, tuned = [base_model, "softmax"], ["control", "softmax"], ["tuned", "softmax1"]
    assert [row for row in rows if "softmax" in row[1]] == [base, control, tuned, base, tuned]
    assert Path("attention.png").read_bytes().startswith(b"\x89PNG")


def test_version1_checkpoint_loads_and_resumes(tmp_path, monkeypatch):
    """The fixture holds 2 steps. expected_losses.json is from a 4-step run of the same release."""
    shutil.copytree(VERSION1_DIRECTORY, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)  # The fixture refers to its base model by a relative path.
    directory, examples_path = Path("checkpoint"), Path("examples.jsonl")
    expected_losses = json.loads(Path("expected_losses.json").read_text())
    loss = compute_checkpoint_loss(directory, examples_path)
    assert loss == pytest.approx(expected_losses[2], rel=0.01)

    config = TrainingConfig(
        base="frost-base",
        attention="softmax1",
        rank=2,
        alpha=4.0,
        learning_rate=0.05,
        batch=4,
        max_tokens=4096,
        seed=0,
    )
    saved_metadata = json.loads((directory / "frost.json").read_text())
    losses = train_checkpoint(config, load_examples(str(examples_path)), 4, directory)
    assert losses[:2] == expected_losses[:2]
    assert losses == pytest.approx(expected_losses, rel=0.01)
    assert json.loads((directory / "frost.json").read_text()) == saved_metadata | {"steps": 4}
    optimizer_states = torch.load(directory / "training.pt")["optimiser"]["state"].values()
    assert {state["step"].item() for state in optimizer_states} == {4}


def test_failed_save_leaves_previous_checkpoint_unchanged(tmp_path, get_base_model, examples_path):
    directory = tmp_path / "checkpoint"
    command = ("train", get_base_model("phi3"), examples_path, "-o", directory, "--batch", 1)
    run_frost_command(*command, "--steps", 1)
    saved_files = {path.name: path.read_bytes() for path in directory.iterdir()}
    with (
        mock.patch("suffice_analysis.frost.training.save_file", side_effect=OSError("disk full")),
        pytest.raises(SystemExit, match="disk full"),
    ):
        run_frost_command(*command, "--steps", 2)
    assert {path.name: path.read_bytes() for path in directory.iterdir()} == saved_files
    assert Checkpoint.from_directory(directory).steps == 1


@pytest.mark.slow
def test_two_process_training_matches_single_process(tmp_path, get_base_model, examples_path):
    arguments = ("train", get_base_model("phi3"), examples_path, "--steps", 3, "--batch", 4)
    arguments += ("--learning-rate", 0.01, "-o")
    run_frost_command(*arguments, tmp_path / "single")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "--local-addr=127.0.0.1", "-m", "suffice", "frost", *arguments]
    environment = os.environ | {"ACCELERATE_USE_CPU": "true"}
    subprocess.run([*map(str, command), tmp_path / "distributed"], env=environment, check=True)
    expected_losses = read_losses(tmp_path / "single")
    assert read_losses(tmp_path / "distributed") == pytest.approx(expected_losses, rel=0.01)
    assert expected_losses[2] < 0.95 * expected_losses[0]


def test_labels_cover_only_the_completion(get_base_model, examples_path):
    tokenizer = AutoTokenizer.from_pretrained(get_base_model("phi3"))
    labels = load_examples(str(examples_path))[3].encode(tokenizer).labels
    target = tokenizer.decode([label for label in labels if label != IGNORE_INDEX])
    assert target == "Add. It is 6.\n</think>\nThe final answer is \\boxed{6}.<|im_end|>"


def test_example_without_completion_is_rejected_with_its_line_number(tmp_path):
    path = tmp_path / "invalid.jsonl"
    path.write_text('{"prompt": "a", "completion": "b"}\n{"prompt": "a"}\n')
    with pytest.raises(SufficeError, match="line 2: no training target"):
        load_examples(str(path))


def test_checkpoint_cannot_be_loaded_with_another_attention_type(
    tmp_path, get_base_model, examples_path
):
    for attention in ("softmax1", "entmax"):
        flags = ("-o", tmp_path / attention, "--attention", attention, "--steps", 1, "--batch", 1)
        run_frost_command("train", get_base_model("phi3"), examples_path, *flags)
    directory = tmp_path / "softmax1"
    with pytest.raises((OSError, ValueError)):
        AutoModelForCausalLM.from_pretrained(directory)
    assert {"config.json", "adapter_config.json"}.isdisjoint(os.listdir(directory))
    with pytest.raises(SufficeError, match="softmax1, not softmax"):
        load_variant(str(directory), "softmax")
    for flags, message in (
        ((directory, "--attention", "softmax"), "softmax1, not softmax"),
        ((directory, "--worker-cls", "other.Worker"), "default --worker-cls"),
        ((tmp_path / "entmax",), "cannot be served"),
    ):
        with mock.patch.dict(os.environ), pytest.raises(SufficeError, match=message):
            configure_server(ServerConfig(), [*map(str, flags)])


def test_training_rejects_a_nonempty_output_directory(tmp_path, get_base_model, examples_path):
    with pytest.raises(SystemExit, match="not empty"):
        run_frost_command("train", get_base_model("phi3"), examples_path, "-o", tmp_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="requires a machine without a GPU")
def test_kernel_benchmark_requires_a_cuda_device():
    with pytest.raises(SystemExit, match="requires a CUDA device"):
        run_frost_command("kernels")
