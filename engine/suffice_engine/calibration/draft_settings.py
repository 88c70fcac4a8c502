"""The schedule and the acceptance conditions of drafts for one answer format."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from suffice_engine.core.limits import MAX_DRAFT_TOKENS

DraftStart = Annotated[int, Field(ge=0, description="The position of the first draft.")]
DraftGap = Annotated[
    int, Field(ge=8, description="Tokens between the first two drafts. Each later gap doubles.")
]
DraftCount = Annotated[int, Field(ge=1, le=16, description="Maximum drafts per response.")]
DraftThreshold = Annotated[
    float, Field(ge=0, le=1, description="Minimum probability of each token of the answer.")
]
DraftLength = Annotated[
    int, Field(ge=1, le=MAX_DRAFT_TOKENS, description="A longer draft is rejected.")
]
DraftKeywords = Annotated[
    str, Field(max_length=256, description="A draft with one of these words is rejected.")
]
DraftConfirmation = Annotated[
    bool, Field(description="Accept a draft only if the previous one passed with the same answer.")
]


class DraftSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    start: DraftStart
    gap: DraftGap
    max_drafts: DraftCount
    threshold: DraftThreshold
    max_tokens: DraftLength
    keywords: DraftKeywords
    confirm: DraftConfirmation
    typical_reasoning_tokens: int = Field(ge=0)
    typical_answer_tokens: int = Field(ge=0)
    """No draft is generated where less reasoning than this is expected to remain."""

    def __str__(self) -> str:
        threshold = f" at {self.threshold}" if self.threshold else ""
        confirmation = ", confirmed" if self.confirm else ""
        return f"drafts from {self.start}{threshold}{confirmation}, up to {self.max_tokens} tokens"
