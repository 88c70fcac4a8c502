"""The part of a request's settings that applies to rendering its prompt and parsing its output."""

from dataclasses import dataclass

from suffice_engine.vllm.frontend.request_context import RequestContext, current_request


@dataclass
class ApiRequestContext(RequestContext):
    disables_reasoning: bool = False
    """Whether the prompt must end with a closed reasoning block."""
    hides_reasoning: bool = False
    note: str | None = None
    """Names the accepted reasoning controls that have no effect on this model."""


def get_api_request() -> ApiRequestContext | None:
    request = current_request.get()
    return request if isinstance(request, ApiRequestContext) else None
