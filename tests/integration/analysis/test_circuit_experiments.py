"""Tests the circuit experiments on small random models, with traces from the fake engine core."""

import json
import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch

from suffice_analysis.circuit.instrumented_model import InstrumentedModel
from suffice_analysis.models import load_model, prepare_for_inference
from suffice_engine.calibration.profile import load_profile
from tests.support.checkpoint import write_checkpoint, write_weights
from tests.support.circuit_models import MOE_SETTINGS
from tests.support.docs import REPOSITORY_ROOT, read_code_blocks

DOCUMENTATION_PAGE = "docs/circuit.md"
SHIPPED_PROFILE_PATH = (
    REPOSITORY_ROOT / "engine/suffice_engine/calibration/profiles/smollm3-3b.json"
)
INTERVAL_PATTERN = re.compile(r"[-+\d.]+ \[[-+\d.]+, [-+\d.]+\]")


@pytest.mark.parametrize(
    "model_type", ["llama", "qwen2", "qwen3", "qwen3_moe", "mistral", "phi3", "smollm3"]
)
@torch.inference_mode()
def test_attributions_sum_to_the_logit_and_ablation_is_local(tmp_path, model_type):
    write_weights(write_checkpoint(tmp_path, "r1"), model_type, dtype="float32", **MOE_SETTINGS)
    base_model, tokens = prepare_for_inference(load_model(str(tmp_path))), list(range(20, 50))
    end_token_id, position = 5, 17
    expected_logit = base_model(torch.tensor([tokens])).logits[0, position, end_token_id].item()

    model = InstrumentedModel(base_model, end_token_id, len(tokens))
    model.compute_hidden_states(tokens)
    embedding, attention, mlp = model.read_attributions(position)
    assert embedding + sum(attention) + sum(mlp) == pytest.approx(expected_logit, abs=1e-4)

    previous_mlp_attributions = model.read_attributions(position - 1).mlp
    with model.ablate_mlps([5], [position]):
        ablated_logit = model.compute_end_logit(model.compute_hidden_states(tokens)[position])
    assert ablated_logit != pytest.approx(expected_logit, abs=1e-4)
    assert model.read_attributions(position - 1).mlp == pytest.approx(previous_mlp_attributions)


def read_documented_commands(keyword):
    """Return the argument lists of the page's shell block that contains `keyword`."""
    (block,) = (block for block in read_code_blocks(DOCUMENTATION_PAGE, "sh") if keyword in block)
    lines = os.path.expandvars(block).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def read_documented_intervals(heading):
    """Return each `value [low, high]` in the page's section that has `heading`."""
    page = (REPOSITORY_ROOT / DOCUMENTATION_PAGE).read_text(encoding="utf-8")
    section = page.partition(f"# {heading}\n")[2].partition("\n#")[0]
    return INTERVAL_PATTERN.findall(section)


def test_documented_commands_resume_and_write_the_profile_and_the_report(
    run_command, problems_path, tmp_path, monkeypatch
):
    model_directory = write_weights(write_checkpoint(tmp_path / "model", "phi4"), "qwen3")
    recording, output, profile = map(Path, ("recording.jsonl", "circuit.json", "profile.json"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RECORDING", str(recording))
    monkeypatch.setenv("PROBLEMS", str(problems_path))
    record_flags = ["--compare", 0, "--max-thinking", 900]
    run_command("record", model_directory, f"{problems_path}@:3", "-o", recording, *record_flags)
    run_command("circuit", recording, problems_path, "-o", output, "--traces", 1)
    first_run = json.loads(output.read_text())
    profile_fields = {"identity": first_run["identity"], "layers": []}
    profile.write_text(json.dumps(json.loads(SHIPPED_PROFILE_PATH.read_text()) | profile_fields))

    for _, *arguments in read_documented_commands("suffice circuit"):
        run_command(*arguments)
    traces = json.loads(output.read_text())["traces"]
    assert len(traces) == 3 and traces["sums/1"] == first_run["traces"]["sums/1"]
    assert len(load_profile(profile).layers) == 4

    last = traces["sums/3"]
    assert len(last["splices"]) == 5 and len(set(last["moved"].values())) == 4
    # The control's margin, computed from a forked cache, equals that of the full forward pass.
    assert min(abs(margin - last["moved"]["nothing"]) for _, margin in last["margins"]) < 0.05
    assert last["ablated"]["nothing"][0] == last["margins"][-1][1] != last["ablated"]["top"][0]

    report = Path("report.html").read_text(encoding="utf-8")
    assert report.partition("The Termination Circuit")[2].count("<img alt") == 5


def test_replay_prints_the_documented_figures(run_command, capsys, monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)
    ((_, *arguments),) = read_documented_commands("suffice replay")
    run_command(*arguments)
    expected_intervals = read_documented_intervals("Early exit")
    assert len(expected_intervals) == 6
    assert set(expected_intervals) <= set(INTERVAL_PATTERN.findall(capsys.readouterr().out))


def test_signals_benchmark_prints_the_documented_figures(capsys, monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)
    ((_, _, module_name, *arguments),) = read_documented_commands("python -m")
    monkeypatch.setattr(sys, "argv", [module_name, *arguments])
    runpy.run_module(module_name, run_name="__main__")
    actual_intervals = INTERVAL_PATTERN.findall(capsys.readouterr().out)
    actual_intervals.remove("+0.000 [+0.000, +0.000]")  # The baseline's gain over itself.
    assert actual_intervals == read_documented_intervals("Predictive value")
