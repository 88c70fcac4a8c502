"""The FROST checkpoint: a LoRA update to a base model, and the attention type used in training.

The filenames differ from those of transformers and PEFT, so that neither can load a checkpoint
and run it with the wrong attention type.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from pydantic import BaseModel, ConfigDict

from suffice_engine.errors import SufficeError
from suffice_engine.storage import read_validated_file
from suffice_kernels.attention_types import AttentionType

if TYPE_CHECKING:
    from torch import Tensor

METADATA_FILENAME = "frost.json"
WEIGHTS_FILENAME = "frost.safetensors"
SERVABLE_ATTENTION_TYPES = ("softmax", "softmax1")


class Checkpoint(BaseModel):
    """The contents of frost.json."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal["suffice-frost"] = "suffice-frost"
    version: Literal[1] = 1
    base: str
    """The directory or hub ID of the base model."""
    revision: str
    """The fingerprint of the base model's weights."""
    attention: AttentionType
    scale: float
    """LoRA alpha divided by rank."""
    steps: int

    @classmethod
    def from_directory(cls, directory: str | Path) -> Self:
        with read_validated_file(Path(directory, METADATA_FILENAME), "FROST metadata file") as text:
            return cls.model_validate_json(text)

    @classmethod
    def load_if_present(cls, model: str | Path) -> Self | None:
        """Return the checkpoint in the directory `model`, or None if it has no frost.json."""
        return cls.from_directory(model) if Path(model, METADATA_FILENAME).is_file() else None

    def check_attention(self, attention: str | None, directory: str) -> None:
        """Raise SufficeError unless `attention` is None or the type used in training."""
        if attention not in (None, self.attention):
            raise SufficeError(
                f"{directory} was trained with attention {self.attention}, not {attention}"
            )

    def check_base_fingerprint(self, fingerprint: str) -> None:
        if fingerprint != self.revision:
            raise SufficeError(
                f"the weights of base model {self.base} have changed since training: "
                f"fingerprint is {fingerprint}, expected {self.revision}"
            )


class LoraMerger:
    """Merges the LoRA factors of a checkpoint into the base model's weights, one at a time."""

    def __init__(self, checkpoint_directory: str | Path, scale: float) -> None:
        from safetensors.torch import load_file

        self._unmerged_factors = load_file(Path(checkpoint_directory, WEIGHTS_FILENAME))
        self._scale = scale

    def merge_weight(self, name: str, weight: "Tensor") -> "Tensor":
        """Return `weight + scale * B @ A`, or `weight` if parameter `name` has no LoRA factors."""
        layer_name, _, parameter_name = name.rpartition(".")
        if parameter_name != "weight" or f"{layer_name}.lora_A" not in self._unmerged_factors:
            return weight
        if not weight.is_floating_point() or weight.dtype.itemsize < 2:
            raise SufficeError(f"cannot merge LoRA into {name}: it is quantized to {weight.dtype}")
        lora_a, lora_b = (
            self._unmerged_factors.pop(f"{layer_name}.{factor_name}").to(weight.device).float()
            for factor_name in ("lora_A", "lora_B")
        )
        return weight.float().addmm(lora_b, lora_a, alpha=self._scale).to(weight.dtype)

    def check_all_merged(self) -> None:
        if self._unmerged_factors:
            raise SufficeError(
                f"no base weight was loaded for {min(self._unmerged_factors)}: "
                "the base model must be loaded from its Hugging Face safetensors files"
            )
