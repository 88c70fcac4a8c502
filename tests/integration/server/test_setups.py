"""Other model families, flags and profiles: each test starts a separate server."""

import os
from unittest import mock

import pytest

from suffice_engine.calibration.profile import ModelIdentity, Profile, RiskLevel
from suffice_engine.errors import SufficeError
from suffice_engine.policies.candidates import THRESHOLD_CANDIDATES
from suffice_engine.vllm.identity import compute_fingerprint
from suffice_engine.vllm.launch import check_version
from suffice_server import launcher
from suffice_server.configuration import ServerConfig
from tests.support.fake_model import Script
from tests.support.fake_server import run_fake_server
from tests.support.http_client import CHAT_PATH, assert_rejected, build_request, send_chat
from tests.support.server_helpers import ANSWER, parse_server_flags


def write_profile(path, directory, **identity):
    level = RiskLevel(
        risk=0.05,
        probes=THRESHOLD_CANDIDATES[1],
        changed_count=0,
        compared_count=99,
        incomparable_count=0,
        token_ratio=0.6,
    )
    identity = ModelIdentity(
        **{"model": str(directory), "revision": compute_fingerprint(str(directory)), **identity}
    )
    Profile(identity=identity, confidence=0.95, levels=(level,)).save(path)
    return path


@pytest.mark.parametrize(
    ("family", "parser"),
    [
        ("qwen3", "optional_think"),
        ("phi4", "optional_think"),
        ("r1", "deepseek_r1"),
        ("qwen3.5", "qwen3"),
        ("magistral", "mistral"),
        ("gpt-oss", "openai_gptoss"),
    ],
)
def test_parser_is_detected_and_policy_stops_for_each_family(checkpoint, family, parser):
    with run_fake_server(checkpoint(family)) as server:
        assert server.llm.vllm_config.structured_outputs_config.reasoning_parser == parser
        for stream in (False, True):
            reply = send_chat(server, Script(), stream, stop_policy="confidence")
            assert (reply.content, reply.report["stopped"]) == (ANSWER, True)
            assert reply.reasoning.strip().endswith("surely 42 then.")


def test_model_without_delimiters_is_served_unmodified(checkpoint):
    with (
        mock.patch("suffice_server.plugin.logger") as logger,
        run_fake_server(checkpoint("plain")) as server,
    ):
        assert "served unmodified" in logger.warning.call_args.args[0]
        assert server.llm.vllm_config.scheduler_config.scheduler_cls is None
        assert "early_stop" not in server.http.post(CHAT_PATH, json=build_request("Hi")).json()
        assert send_chat(server, "Hi", stop_policy="auto").report["reason"] == "no_thinking_markers"
        assert_rejected(
            server, CHAT_PATH, build_request("Hi", thinking_budget=9), "thinking_budget"
        )


def test_suffice_routes_require_the_api_key(checkpoint):
    with run_fake_server(checkpoint(), ["--api-key", "secret"]) as server:
        for path in ("/v1/stop_policies", "/v1/savings"):
            assert server.http.get(path).status_code == 401
            assert (
                server.http.get(path, headers={"Authorization": "Bearer secret"}).status_code == 200
            )
        assert (
            server.http.post(CHAT_PATH, json=build_request("Hi", stop_policy="x")).status_code
            == 401
        )


def test_answer_fits_in_max_model_len(checkpoint):
    with run_fake_server(checkpoint(), ["--max-model-len", "400"]) as server:
        reply = send_chat(server, Script(), stop_policy={"name": "budget", "tokens": 5000})
        assert (reply.content, reply.report["reason"]) == (ANSWER, "max_tokens")


def test_request_is_passed_through_if_its_grammar_covers_reasoning(checkpoint):
    with run_fake_server(
        checkpoint("r1"), ["--structured-outputs-config.enable_in_reasoning=true"]
    ) as server:
        reply = send_chat(
            server, Script(), response_format={"type": "json_object"}, stop_policy="confidence"
        )
        assert reply.report["reason"] == "grammar_covers_thinking"


def test_profile_enables_auto_only_for_matching_weights(checkpoint, tmp_path):
    directory, adapter = checkpoint("phi4"), tmp_path / "adapter"
    adapter.mkdir()
    profiles = [write_profile(tmp_path / "p.json", directory)]
    config = ServerConfig(profiles=profiles, audit_rate=0, calibrates_online=False)
    with run_fake_server(
        directory, ["--enable-lora", "--lora-modules", f"tuned={adapter}"], config
    ) as server:
        assert send_chat(server, Script()).report["stopped"]
        assert send_chat(server, Script(), stop_policy={"risk": 0.1}).report["stopped"]
        grammar_report = send_chat(server, Script(), response_format={"type": "json_object"}).report
        assert (grammar_report["stopped"], grammar_report["probes"]) == (
            False,
            0,
        ) and "grammar" in grammar_report["note"]
        response = server.http.post(CHAT_PATH, json=build_request("Hi", stop_policy={"risk": 0.01}))
        assert "0.05" in response.json()["error"]["message"]

        report = send_chat(server, Script(), model="tuned").report
        assert (report["stopped"], report["reason"]) == (False, "shadow")
        assert f"`suffice calibrate {directory} PROMPTS --adapter={adapter}`" in report["note"]
        server.core.requests.clear()
        assert send_chat(server, Script(), model="tuned", stop_policy="confidence").report[
            "stopped"
        ]
        assert {request.lora_request.lora_name for request in server.core.requests} == {"tuned"}


@pytest.mark.parametrize(
    "identity_fields", [{"revision": "abc"}, {"quantization": "fp8"}, {"attention": "softmax1"}]
)
def test_profile_with_a_different_identity_is_rejected(checkpoint, tmp_path, identity_fields):
    config = ServerConfig(
        profiles=[write_profile(tmp_path / "p.json", checkpoint(), **identity_fields)]
    )
    with (
        pytest.raises(SufficeError, match=f"{next(iter(identity_fields))} is"),
        run_fake_server(checkpoint(), [], config),
    ):
        pass


def test_default_policy_that_cannot_run_is_rejected_at_startup(checkpoint):
    config = ServerConfig(stop_policy='{"name": "auto", "risk": 0.1}')
    with (
        pytest.raises(SufficeError, match="risk requires a profile"),
        run_fake_server(checkpoint(), [], config),
    ):
        pass


def test_calibration_note_includes_the_attention_flag(checkpoint):
    config = ServerConfig(calibrates_online=False)
    with run_fake_server(checkpoint(), ["--attention", "softmax1"], config) as server:
        assert "PROMPTS --attention=softmax1`" in send_chat(server, Script()).report["note"]


def test_defaults_bind_to_loopback_and_explicit_flags_override_them(checkpoint, tmp_path):
    args, environment = parse_server_flags(checkpoint())
    assert (args.host, args.enable_prefix_caching) == ("127.0.0.1", True)
    assert environment["VLLM_NO_USAGE_STATS"] == "1"
    assert "lora_filesystem_resolver" in environment["VLLM_PLUGINS"].split(",")

    (tmp_path / "c.yaml").write_text("block-size: 64\n")
    flags = ["--host", "::1", "--reasoning_parser=qwen3", "--config", tmp_path / "c.yaml"]
    args, environment = parse_server_flags(checkpoint(), *flags, VLLM_PLUGINS="custom")
    assert (args.host, args.reasoning_parser, args.block_size) == ("::1", "qwen3", 64)
    assert environment["VLLM_PLUGINS"] == "custom,suffice"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (
            ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 2}'],
            "speculative",
        ),
        (["--logprobs-mode", "processed_logprobs"], "raw log-probabilities"),
    ],
)
def test_circuit_policies_are_rejected_with_the_cause_where_unsupported(checkpoint, flags, cause):
    args, _ = parse_server_flags(checkpoint(), *flags)
    assert not args.logits_processors and not args.additional_config
    with mock.patch.dict(os.environ), pytest.raises(SufficeError, match=cause):
        launcher.configure_server(ServerConfig(watch=[0]), [str(checkpoint()), *flags])
    if cause != "speculative":  # The fake core has no speculative decoding.
        with run_fake_server(checkpoint(), flags) as server:
            for policy in ("circuit", "inline"):
                response = server.http.post(CHAT_PATH, json=build_request("Hi", stop_policy=policy))
                assert response.status_code == 400 and cause in response.text


def test_startup_fails_if_the_plugin_cannot_run(checkpoint):
    import_failure = mock.patch.dict("sys.modules", {"suffice_server.plugin": None})
    with import_failure, pytest.raises(SufficeError, match="plugin did not load"):
        parse_server_flags(checkpoint())
    with pytest.raises(SufficeError, match="grpc"):
        parse_server_flags(checkpoint(), "--grpc")


@pytest.mark.parametrize("version", ["0.31.9", "0.37.0", "1.0.0", "dev"])
def test_untested_vllm_version_is_rejected(version):
    with pytest.raises(SufficeError, match=f"{version} is outside"):
        check_version(version)
