"""The routes that Suffice adds. Those under /v1 require vLLM's API key."""

from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse

from suffice_client.types import Policies, PolicyInfo
from suffice_engine.policies.registry import load_policy_classes, serialize_policy
from suffice_server import calibration_routes, savings_routes
from suffice_server.request_parser import RequestParser

PLAYGROUND_DIRECTORY = Path(__file__).with_name("playground")

router = APIRouter()
router.include_router(savings_routes.router)
router.include_router(calibration_routes.router)


@router.get("/playground", include_in_schema=False)
async def get_playground() -> FileResponse:
    return FileResponse(PLAYGROUND_DIRECTORY / "index.html")


@router.get("/v1/stop_policies")
async def list_stop_policies(request: Request) -> Policies:
    """Return the policies that `stop_policy` may name, with the JSON schemas of their settings."""
    parser: RequestParser = request.app.state.suffice.request_parser
    entries = []
    for name in parser.allowed_policy_names:
        policy_class = load_policy_classes()[name]
        schema = policy_class.model_json_schema()
        if not parser.allows_shadow:
            del schema["properties"]["shadow"]
        entries.append(PolicyInfo(name=name, description=policy_class.__doc__, schema=schema))
    profile = parser.profiles.get(None)
    return Policies(
        default=serialize_policy(parser.default_policy),
        profile=profile.model_dump(mode="json", by_alias=True) if profile else None,
        data=entries,
    )
