"""A profile stores the stop settings that calibration certified for one model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from suffice_engine.answers.base import FormatName
from suffice_engine.calibration.draft_settings import DraftSettings
from suffice_engine.calibration.migration import migrate_profile
from suffice_engine.calibration.setting_types import (
    ConfidenceThreshold,
    KeywordList,
    MaxProbeInterval,
    MinProbeInterval,
    ProbeIntervalRatio,
    RepeatCount,
    StopMessage,
)
from suffice_engine.core.probes import ProbePrompt
from suffice_engine.errors import SufficeError
from suffice_engine.storage import read_validated_file, write_text_atomically

_DOUBT_ONLY_FIELDS = ("doubts", "patience", "sign_off")


class _FrozenModel(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, validate_by_name=True, serialize_by_alias=True
    )


class ModelIdentity(_FrozenModel):
    """The properties of a served model that affect its probe results."""

    model: str
    revision: str | None = None
    """A fingerprint of the weights, equal for a hub repository and a local copy of it."""
    quantization: str | None = None
    adapter: str | None = None
    """A fingerprint of the LoRA adapter's weights."""
    attention: str = "softmax"

    @property
    def flags(self) -> tuple[str, ...]:
        """The command-line flags that select `quantization` and `attention`."""
        overrides = self.model_dump(include={"quantization", "attention"}, exclude_defaults=True)
        return tuple(f"--{name}={value}" for name, value in overrides.items())

    def list_differences(self, other: "ModelIdentity") -> list[str]:
        """Return one message for each field in which `other` differs."""
        # A directory name does not identify a model, so only its fingerprint is compared.
        is_local = Path(self.model).is_absolute() or Path(other.model).is_absolute()
        ignored_field = "model" if is_local and self.revision else None
        return [
            f"{field} is {getattr(other, field)!r}, not {value!r}"
            for field, value in self
            if field != ignored_field and value != getattr(other, field)
        ]


class ThresholdCandidate(_FrozenModel):
    """Every setting of a policy that calibration tests, independent of the class defaults."""

    rule: Literal["confidence", "doubt"]
    """The policy name. The fields up to `sign_off` are that policy's settings."""
    threshold: ConfidenceThreshold
    repeats: RepeatCount
    cue: ProbePrompt
    gap: MinProbeInterval
    growth: ProbeIntervalRatio
    doubts: KeywordList | None = None
    patience: MaxProbeInterval | None = None
    sign_off: StopMessage | None = None
    max_probe_tokens: int = Field(ge=1)
    """The maximum number of tokens that one probe decodes."""
    max_non_math_probes: int = Field(ge=1)
    """Probing ends after this many consecutive non-mathematical answers."""

    @model_validator(mode="after")
    def _validate_rule_fields(self) -> Self:
        is_doubt = self.rule == "doubt"
        for field in _DOUBT_ONLY_FIELDS:
            if (getattr(self, field) is None) == is_doubt:
                relation = "requires" if is_doubt else "does not accept"
                raise ValueError(f"rule {self.rule!r} {relation} the setting {field!r}")
        return self

    def __str__(self) -> str:
        return f"auto at {self.threshold}"


class Candidate(_FrozenModel):
    """The probes and drafts of `auto` for the requests of one answer format."""

    answer_format: FormatName = FormatName.MATH
    probes: Annotated[ThresholdCandidate | None, Field(alias="rung")] = None
    draft: DraftSettings | None = None

    @model_validator(mode="after")
    def _validate_mechanisms(self) -> Self:
        if not (self.probes or self.draft):
            raise ValueError("a level requires 'rung' or 'draft'")
        if self.probes and self.answer_format is not FormatName.MATH:
            raise ValueError(
                f"'rung' applies only to the format 'math', not '{self.answer_format}'"
            )
        return self

    def __str__(self) -> str:
        if not self.probes:
            return f"auto with {self.answer_format} {self.draft}"
        return f"{self.probes} with {self.draft}" if self.draft else str(self.probes)


class RiskLevel(Candidate):
    risk: float = Field(gt=0, lt=1)
    """The upper bound on the fraction of changed answers, at the profile's confidence."""
    changed_count: Annotated[int, Field(alias="changed")]
    compared_count: Annotated[int, Field(alias="compared")]
    incomparable_count: Annotated[int, Field(alias="incomparable")]
    token_ratio: float
    """Total tokens divided by baseline tokens, on the calibration prompts."""


class Profile(_FrozenModel):
    format: Literal["suffice-profile"] = "suffice-profile"
    version: Literal[3] = 3
    identity: ModelIdentity
    confidence: float
    levels: tuple[RiskLevel, ...] = Field(min_length=1)
    layers: tuple[int, ...] = ()
    """The MLP layers with the largest attribution to the end delimiter's logit."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_version(cls, document: Any) -> Any:
        return migrate_profile(document)

    def list_levels(self, answer_format: FormatName, risk: float | None = None) -> list[RiskLevel]:
        """Return the levels of `answer_format` at or below `risk`, in order of increasing risk."""
        levels = sorted(self.levels, key=lambda level: level.risk)
        if risk is not None and risk < levels[0].risk:
            risks = ", ".join(map(str, dict.fromkeys(level.risk for level in levels)))
            raise SufficeError(f"risk {risk} is below the profile's levels: {risks}", "risk")
        return [
            level
            for level in levels
            if level.answer_format is answer_format and (risk is None or level.risk <= risk)
        ]

    def save(self, path: Path) -> None:
        write_text_atomically(path, self.model_dump_json(indent=2) + "\n")


def load_profile(path: Path) -> Profile:
    with read_validated_file(path, "profile") as text:
        return Profile.model_validate_json(text)


def load_matching_profiles(
    identity: ModelIdentity, paths: Sequence[Path] = ()
) -> dict[str | None, Profile]:
    """Return the profiles of `identity` by adapter fingerprint.

    A mismatch is an error for a profile in `paths`, and is skipped for a bundled profile.
    """
    profiles: dict[str | None, Profile] = {}
    for path in [*_list_bundled_paths(), *paths]:
        profile = load_profile(path)
        adapter = profile.identity.adapter
        differences = profile.identity.list_differences(
            identity.model_copy(update={"adapter": adapter})
        )
        if not differences:
            profiles[adapter] = profile
        elif path in paths:
            raise _create_mismatch_error(path, differences)
    return profiles


def find_profile(identity: ModelIdentity, path: Path | None = None) -> Profile | None:
    """Return the profile at `path`, or else the bundled one, for this model and adapter."""
    if path and (differences := load_profile(path).identity.list_differences(identity)):
        raise _create_mismatch_error(path, differences)
    return load_matching_profiles(identity, [path] if path else []).get(identity.adapter)


def get_profiled_layers(model: str, paths: Sequence[Path] = ()) -> tuple[int, ...]:
    """Return the layers to watch. Matches by name, since the weights are not yet downloaded."""
    bundled_profiles = map(load_profile, _list_bundled_paths())
    profiles = [
        *map(load_profile, paths),
        *(profile for profile in bundled_profiles if profile.identity.model == model),
    ]
    return next((profile.layers for profile in profiles if profile.layers), ())


def find_previous_profile(identity: ModelIdentity, path: Path) -> Profile | None:
    """Return the profile that a new one at `path` replaces: that file, or the bundled one."""
    try:
        return find_profile(identity, path)
    except SufficeError:  # The file is missing, invalid or for another model.
        return find_profile(identity)


def _list_bundled_paths() -> list[Path]:
    return sorted(Path(__file__).with_name("profiles").glob("*.json"))


def _create_mismatch_error(path: Path, differences: list[str]) -> SufficeError:
    return SufficeError(f"{path} is a profile for another set-up: {'; '.join(differences)}")
