"""Names of the attention functions. Imports no third-party package, so the CLI can load it."""

from typing import Literal, get_args

AttentionType = Literal["softmax1", "softmax1_shifted", "softmax", "sparsemax", "entmax"]
ATTENTION_TYPES: tuple[AttentionType, ...] = get_args(AttentionType)
