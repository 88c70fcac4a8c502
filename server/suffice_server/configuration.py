"""The operator's settings, which reach vLLM's API server processes through the environment."""

import math
import os
from pathlib import Path

from pydantic import BaseModel, Field

from suffice_engine.calibration.profile import load_profile
from suffice_engine.core.limits import DEFAULT_MAX_PROBE_RATIO
from suffice_engine.errors import SufficeError
from suffice_engine.policies.base import Policy
from suffice_engine.policies.registry import load_policy_classes, parse_policy, parse_policy_spec

_ENVIRONMENT_VARIABLE = "SUFFICE_SETTINGS"


def get_default_state_directory() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "suffice")


class ServerConfig(BaseModel):
    stop_policy: str = "auto"
    profiles: list[Path] = []
    audit_rate: float = 0.02
    state_directory: Path = Field(default_factory=get_default_state_directory)
    calibrates_online: bool = True
    risk: float | None = None
    """For online calibration. None selects the default, and lets any profile apply."""
    watch: list[int] | None = None
    """The layers whose logit attribution is reported. None selects the default layers."""
    max_reasoning_tokens: int | None = None
    max_probe_ratio: float = DEFAULT_MAX_PROBE_RATIO
    allowed_policies: list[str] | None = None
    """None allows every installed policy."""
    keep_alive_interval: float = 10
    """The longest silence on an event stream, in seconds. 0 disables keep-alive comments."""

    @property
    def default_policy(self) -> Policy:
        return parse_policy(parse_policy_spec(self.stop_policy))

    @property
    def allowed_policy_names(self) -> list[str]:
        allowed_names = self.allowed_policies
        return [
            name for name in load_policy_classes() if allowed_names is None or name in allowed_names
        ]

    def check_values(self) -> None:
        """Raise SufficeError for each fault that can be detected before the model is loaded."""
        if not 0 <= self.audit_rate <= 1:
            raise SufficeError(f"--audit-rate must be from 0 to 1, not {self.audit_rate}")
        if self.risk is not None and not 0 < self.risk < 1:
            raise SufficeError(f"--risk must be between 0 and 1, not {self.risk}")
        if self.risk is not None and not self.calibrates_online:
            raise SufficeError("--risk has no effect with --no-online-calibration")
        if self.max_reasoning_tokens is not None and self.max_reasoning_tokens < 0:
            raise SufficeError(
                f"--max-reasoning-tokens must be at least 0, not {self.max_reasoning_tokens}"
            )
        if not 0 <= self.max_probe_ratio < math.inf:
            raise SufficeError(
                f"--max-probe-ratio must be finite and at least 0, not {self.max_probe_ratio}"
            )
        for path in self.profiles:
            load_profile(path)
        try:
            default_name = self.default_policy.name
        except SufficeError as error:
            raise SufficeError(f"--stop-policy: {error}") from None
        for name in self.allowed_policies or ():
            if name not in load_policy_classes():
                raise SufficeError(
                    f"--allowed-policies: unknown policy {name!r}; "
                    f"installed: {', '.join(load_policy_classes())}"
                )
        if default_name not in self.allowed_policy_names:
            raise SufficeError(
                f"--allowed-policies must include the default policy, {default_name!r}: "
                "add it, or set --stop-policy"
            )

    @classmethod
    def from_environment(cls) -> "ServerConfig":
        return cls.model_validate_json(os.environ.get(_ENVIRONMENT_VARIABLE, "{}"))

    def export_to_environment(self) -> None:
        os.environ[_ENVIRONMENT_VARIABLE] = self.model_dump_json()
