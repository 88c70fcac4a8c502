"""The policies of `auto` for models without a profile.

`python -m benchmarks.public_traces FILE --select` compares the candidates. Qwen3's threshold is one
step stricter than the selected one, which loses accuracy on harder problems.
"""

import re
from dataclasses import dataclass

from suffice_engine.policies.base import PolicyContext
from suffice_engine.policies.deer import Deer

_HUB_SNAPSHOT_PATH = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/[^/]+")


@dataclass(frozen=True)
class ModelFamily:
    name: str
    publisher: str
    model_pattern: str
    """Matches the complete repository name, so that fine-tunes and later releases are excluded."""
    fallback_policy: Deer

    def includes_model(self, model: str) -> bool:
        """`model` is a hub repository id, or an absolute directory named like a repository."""
        if snapshot_match := _HUB_SNAPSHOT_PATH.fullmatch(model):
            model = "/".join(snapshot_match.groups())
        prefix = "/(?:.*/)?" if model.startswith("/") else f"{self.publisher}/"
        return bool(re.fullmatch(prefix + self.model_pattern, model, re.IGNORECASE))


MODEL_FAMILIES = (
    ModelFamily(
        "Qwen3",
        "Qwen",
        r"Qwen3-[\d.]+B(?:-A\d+B)?(?:-FP8|-AWQ|-GPTQ-Int[48])?",
        Deer(variant="qwen3", threshold=0.998, max_probes=30),
    ),
    ModelFamily(
        "DeepSeek-R1-Distill-Qwen",
        "deepseek-ai",
        r"DeepSeek-R1-Distill-Qwen-[\d.]+B",
        Deer(variant="min", threshold=0.995, max_probes=30),
    ),
)


def find_model_family(context: PolicyContext) -> ModelFamily | None:
    """Return None for an unknown model, or if an adapter or attention variant modifies it."""
    if not all(flag.startswith("--quantization=") for flag in context.flags):
        return None
    return next((family for family in MODEL_FAMILIES if family.includes_model(context.model)), None)
