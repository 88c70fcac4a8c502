"""Tests the circuit's stored formats against the shipped version 1 files."""

import json

import pytest

from suffice_analysis.circuit.findings import Findings
from suffice_analysis.circuit.summary import build_summary_rows
from suffice_engine.calibration.profile import ModelIdentity
from suffice_engine.circuit.statement import Statement
from suffice_engine.errors import SufficeError
from tests.support.docs import REPOSITORY_ROOT

CIRCUIT_PATH = REPOSITORY_ROOT / "recordings/smollm3-3b-circuit.json"
IDENTITY = ModelIdentity(**json.loads(CIRCUIT_PATH.read_text())["identity"])


def test_version_1_file_is_unchanged_by_load_and_save(tmp_path):
    output_path = tmp_path / "circuit.json"
    Findings.load(CIRCUIT_PATH, IDENTITY).save(output_path)
    assert output_path.read_bytes() == CIRCUIT_PATH.read_bytes()
    assert list(tmp_path.iterdir()) == [output_path]


def test_load_rejects_a_file_for_a_different_model():
    with pytest.raises(SufficeError, match="different model configuration: quantization"):
        Findings.load(CIRCUIT_PATH, IDENTITY.model_copy(update={"quantization": "fp8"}))


def test_summary_reproduces_the_documented_results():
    findings = Findings.load(CIRCUIT_PATH, IDENTITY)
    assert findings.select_circuit_layers() == [30, 31, 32, 35]
    assert [value for _, _, value, _ in build_summary_rows(findings)] == [
        *("0.70", "0.14", "-26.1", "11.0"),
        *("0.78 [0.63, 0.89]", "0.11 [0.04, 0.25]", "0.13 [0.05, 0.30]", "0.03 [0.00, 0.14]"),
        *("0.35 [0.22, 0.51]", "0.30 [0.17, 0.46]", "1.04", "1.00 [0.91, 1.00]", "1.02"),
        *("1.00 [0.91, 1.00]", "0.72 [0.56, 0.84]", "0.78", "0.86 [0.71, 0.94]", "0.78"),
    ]


def test_default_statement_json_matches_the_recorded_lookup_key():
    recording = (REPOSITORY_ROOT / "recordings/smollm3-3b-tuning.jsonl").read_text(encoding="utf-8")
    arms = {json.loads(line).get("arm") for line in recording.split("\n") if line}
    assert f"inline {Statement().model_dump_json()}" in arms
