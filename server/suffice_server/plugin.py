"""The endpoint plugin that installs Suffice in vLLM's API server."""

import logging
from argparse import Namespace
from dataclasses import dataclass

from fastapi import FastAPI
from starlette.datastructures import State
from starlette.staticfiles import StaticFiles

from suffice_engine.online.calibrator import OnlineCalibrator
from suffice_engine.vllm.circuit_flags import get_watched_layers
from suffice_engine.vllm.frontend.early_exit import EarlyExitConfig, EarlyExitEngine
from suffice_engine.vllm.frontend.served_model import ServedModel
from suffice_engine.vllm.identity import identify_model
from suffice_engine.vllm.patches.api_handlers import (
    patch_chat_rendering,
    patch_message_conversion,
    patch_output_parsers,
)
from suffice_engine.vllm.serve_command import EngineClient
from suffice_server.configuration import ServerConfig
from suffice_server.middleware import EarlyStopMiddleware
from suffice_server.request_parser import RequestParser
from suffice_server.routes import PLAYGROUND_DIRECTORY, router
from suffice_server.usage import UsageTracker

logger = logging.getLogger("vllm.suffice")  # A child of vLLM's logger shares its handlers.


@dataclass(frozen=True)
class ServerState:
    """The value of `app.state.suffice`."""

    config: ServerConfig
    engine: EarlyExitEngine
    request_parser: RequestParser
    usage_tracker: UsageTracker


class SufficePlugin:
    name = "suffice"
    required_tasks = None

    def attach_router(self, app: FastAPI) -> None:
        app.include_router(router)
        app.mount("/playground", StaticFiles(directory=PLAYGROUND_DIRECTORY))
        app.add_middleware(EarlyStopMiddleware)

    async def init_state(self, engine_client: EngineClient, state: State, args: Namespace) -> None:
        config, vllm_config = ServerConfig.from_environment(), engine_client.vllm_config
        engine_config = EarlyExitConfig(
            config.audit_rate, config.max_reasoning_tokens, config.max_probe_ratio
        )
        model_name = vllm_config.model_config.served_model_name
        usage_tracker = UsageTracker(config, identify_model(vllm_config), model_name)
        calibrator = None
        if config.calibrates_online:
            calibrator = OnlineCalibrator(config.state_directory, config.risk)
        engine = EarlyExitEngine(engine_client, engine_config, usage_tracker, calibrator)
        tokenizer_adapter = engine.backend.tokenizer_adapter if engine.backend else None
        model = ServedModel.from_engine(engine_client, tokenizer_adapter, args.chat_template)
        parser = RequestParser(config, model, state.openai_serving_models.lora_requests)
        can_generate = getattr(state, "openai_serving_chat", None) is not None
        if can_generate and args.reasoning_parser:
            patch_message_conversion(state.anthropic_serving_messages)
        state.suffice = ServerState(config, engine, parser, usage_tracker)
        context, policy = parser.policy_context, parser.default_policy
        if tokenizer_adapter is None:
            logger.warning(
                "Suffice: %s has no reasoning delimiters, so it is served unmodified. "
                "If it is a reasoning model, set --reasoning-parser.",
                context.model,
            )
            return
        if can_generate:  # A pooling model has no chat handlers.
            patch_output_parsers(state, tokenizer_adapter, engine_client.renderer.tokenizer)
            patch_chat_rendering(state.online_renderer, tokenizer_adapter, model.template)
        risks = context.profile and ", ".join(
            f"{level.risk} ({level.answer_format})" for level in context.profile.levels
        )
        profile_summary = f"the profile's risk levels are {risks}" if risks else "no profile"
        # `build_plan` raises SufficeError if the default policy cannot run on this model.
        note = policy.build_plan(context).note or profile_summary
        if calibrator:
            note = (
                f"{profile_summary}; auto calibrates itself at risk {calibrator.risk}, "
                f"with state in {config.state_directory}"
            )
        logger.info("Suffice: the default stop policy is %s; %s.", policy.name, note)
        logger.info("Suffice: watched layers: %s.", get_watched_layers(vllm_config) or "none")
