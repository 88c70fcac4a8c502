"""Validated types of the policy settings that a profile stores. The policies use the same types."""

from typing import Annotated

from pydantic import Field

ConfidenceThreshold = Annotated[
    float, Field(ge=0, le=1, description="Minimum probability of the forced answer.")
]
RepeatCount = Annotated[int, Field(ge=1, le=16)]
MinProbeInterval = Annotated[int, Field(ge=16, description="Minimum tokens between probes.")]
ProbeIntervalRatio = Annotated[
    float,
    Field(ge=0, le=1, description="Minimum probe interval, as a fraction of the position."),
]
MaxProbeInterval = Annotated[
    int, Field(ge=0, description="Tokens without a probe after which any paragraph is probed.")
]
KeywordList = Annotated[
    str,
    Field(
        max_length=256,
        description="Reflection keywords, separated by spaces. "
        "A paragraph that starts with one is probed.",
    ),
]
StopMessage = Annotated[
    str,
    Field(
        pattern=r"^[\w ,.:!'-]*$",
        max_length=256,
        description="The last line of reasoning after a stop: words and punctuation, or empty.",
    ),
]
