"""The circuit file: the results of the experiments for each trace."""

from enum import StrEnum
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from suffice_engine.calibration.profile import ModelIdentity
from suffice_engine.errors import SufficeError
from suffice_engine.storage import read_validated_file, write_text_atomically

CIRCUIT_LAYER_COUNT = 4
"""The number of MLPs that the circuit is assumed to consist of."""


class SpliceCondition(StrEnum):
    """The sentence that is inserted into a trace. The values are stored keys."""

    TRACE_ANSWER = "own"
    PERTURBED_ANSWER = "another number"
    EARLY_TRACE_ANSWER = "own, too early"
    OTHER_TRACE_ANSWER = "another problem's"
    NON_ANSWER = "non-answer"


class AblationCondition(StrEnum):
    """The MLPs whose output is set to zero. The values are stored keys."""

    CONTROL = "nothing"
    TOP_LAYERS = "top"
    RANDOM_LAYERS = "random"


class InterventionCondition(StrEnum):
    """The vector that is added to the residual stream. The values are stored keys."""

    CONTROL = "nothing"
    PATCHED = "patched"
    STEERED_X1 = "steered x1"
    STEERED_X2 = "steered x2"


STEERING_COEFFICIENTS = {InterventionCondition.STEERED_X1: 1, InterventionCondition.STEERED_X2: 2}


class TraceResult(BaseModel):
    """The results for one trace. The circuit fires where a stop margin is above 0."""

    model_config = ConfigDict(extra="forbid", validate_by_name=True, serialize_by_alias=True)

    end_logit: Annotated[float, Field(alias="logit")]
    """The logit of the end delimiter at the end of reasoning: the sum of the attributions."""
    embedding_attribution: Annotated[float, Field(alias="embedding")]
    attention_attributions: Annotated[list[float], Field(alias="attention")]
    mlp_attributions: Annotated[list[float], Field(alias="mlp")]
    sentence_margins: Annotated[list[tuple[float, float]], Field(alias="margins")]
    """(fraction of the reasoning, stop margin) at each sentence end, then at the reasoning end."""
    splice_margins: Annotated[dict[SpliceCondition, float], Field(alias="splices")]
    ablation_results: Annotated[
        dict[AblationCondition, tuple[float, float]], Field(alias="ablated")
    ]
    """(stop margin at the end of reasoning, perplexity of the reasoning)."""
    intervention_margins: Annotated[dict[InterventionCondition, float], Field(alias="moved")]
    """The stop margin at a paragraph boundary after the sufficiency point."""
    residual_difference: Annotated[list[float], Field(alias="difference")]
    """The residual stream at the end of reasoning minus that at the paragraph boundary."""


class Findings(BaseModel):
    """The content of a circuit file."""

    model_config = ConfigDict(extra="forbid")

    format: Literal["suffice-circuit"] = "suffice-circuit"
    version: Literal[1] = 1
    identity: ModelIdentity
    traces: dict[str, TraceResult] = {}

    @classmethod
    def load(cls, path: Path, identity: ModelIdentity) -> Self:
        """Read `path`. Raise SufficeError if it is invalid or does not match `identity`."""
        with read_validated_file(path, "circuit file") as text:
            findings = cls.model_validate_json(text)
        if differences := findings.identity.list_differences(identity):
            raise SufficeError(
                f"{path} is a circuit file for a different model configuration: "
                f"{'; '.join(differences)}"
            )
        return findings

    def save(self, path: Path) -> None:
        write_text_atomically(path, self.model_dump_json() + "\n")

    def compute_mean_attention_attributions(self) -> list[float]:
        return _compute_column_means(
            [result.attention_attributions for result in self.traces.values()]
        )

    def compute_mean_mlp_attributions(self) -> list[float]:
        return _compute_column_means([result.mlp_attributions for result in self.traces.values()])

    def select_circuit_layers(self) -> list[int]:
        """Return the layers with the largest mean MLP attribution, in ascending order."""
        return select_top_layers(self.compute_mean_mlp_attributions())


def select_top_layers(attributions: list[float]) -> list[int]:
    """Return the indices of the CIRCUIT_LAYER_COUNT largest `attributions`, in ascending order."""
    ranked_layers = sorted(range(len(attributions)), key=attributions.__getitem__)
    return sorted(ranked_layers[-CIRCUIT_LAYER_COUNT:])


def _compute_column_means(rows: list[list[float]]) -> list[float]:
    return [fmean(column) for column in zip(*rows, strict=True)]
