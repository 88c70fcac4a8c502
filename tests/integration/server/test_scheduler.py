"""The fork scheduler on vLLM's real scheduler and KV cache manager, with a simulated worker."""

import asyncio

import pytest
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher

from suffice_engine.vllm.engine_core import forks, pinned_prefix, slot_reserve
from suffice_engine.vllm.roles import Role
from tests.support.fake_server import build_fake_app
from tests.support.scheduler_simulation import BLOCK_SIZE, SimulatedEngine, simulate_load

SLOT_COUNT = 16
PROMPT = range(40)


@pytest.fixture(scope="module")
def vllm_config(checkpoint):
    async def build_config():
        flags = ["--max-num-seqs", str(SLOT_COUNT), "--max-num-batched-tokens", "160"]
        _, llm = await build_fake_app(checkpoint(), flags)
        llm.shutdown()
        return llm.vllm_config

    return asyncio.run(build_config())


@pytest.fixture(params=["fcfs-sync", "fcfs-async", "priority-sync", "priority-async"])
def build_engine(request, vllm_config, monkeypatch):
    policy, _, mode = request.param.partition("-")
    monkeypatch.setattr(vllm_config.scheduler_config, "policy", policy)
    monkeypatch.setattr(vllm_config.scheduler_config, "async_scheduling", mode == "async")

    def build(block_count=1000, sliding_windows=(None,), has_mamba=False):
        engine = SimulatedEngine(vllm_config, block_count, sliding_windows, has_mamba)
        monkeypatch.setattr(forks, "monotonic", engine.get_time)
        return engine

    return build


def start_parent(engine, token_count=75, **options):
    parent = engine.add_request(Role.REASONING, PROMPT, **options)
    engine.run_until(lambda: parent.num_tokens >= token_count)
    return parent


def get_cached_token_count(engine, fork):
    engine.run_until(fork.is_finished)
    return engine.cached_token_counts[fork]


def count_recomputed_tokens(engine, record):
    return record.shared_length - engine.cached_token_counts[record.request]


def test_forks_bypass_the_queue_into_reserved_slots(build_engine):
    engine = build_engine()
    for index in range(10 * SLOT_COUNT):
        engine.add_request(Role.REASONING, [1] * 8, choice_id=str(index))
    parents = engine.step()
    assert len(parents) == 14
    probe = engine.add_fork(Role.PROBE, parents[0], 8, max_tokens=50)
    assert engine.step() == [probe]
    assert engine.step() == []
    answers = [engine.add_fork(Role.ANSWER, parent, 8) for parent in parents[1:4]]
    assert engine.step() == answers[:1]


def test_reserve_follows_the_slots_that_forks_use(build_engine, monkeypatch):
    monkeypatch.setattr(slot_reserve, "WINDOW_STEPS", 4)
    engine = build_engine()
    parents = [
        engine.add_request(Role.REASONING, [1] * 8, 16 + 9 * (index > 0), str(index))
        for index in range(2 * SLOT_COUNT)
    ]
    engine.run_until(lambda: len(engine.scheduler.running) == SLOT_COUNT, max_step_count=5)
    probe = engine.add_fork(Role.PROBE, parents[1], 8, max_tokens=1)
    engine.run_until(probe.is_finished)
    assert parents[0].is_finished() and not parents[1].is_finished()
    engine.step()
    assert len(engine.scheduler.running) == SLOT_COUNT - 1


@pytest.mark.parametrize("difference", [None, "token", "salt"])
def test_fork_reuses_only_the_block_hashes_that_it_would_compute(build_engine, difference):
    engine = build_engine()
    parent = start_parent(engine)
    prompt = [*parent.all_token_ids[:70], *range(20)]
    prompt[3] += difference == "token"
    salt = "other" if difference == "salt" else None
    fork = engine.add_request(Role.PROBE, prompt, shared_length=70, cache_salt=salt)
    hashes, fork.block_hashes = fork.block_hashes, []
    assert hashes == get_request_block_hasher(BLOCK_SIZE, sha256)(fork)
    assert (hashes[3] is parent.block_hashes[3]) == (difference is None)


def test_requests_without_a_policy_use_every_slot(build_engine):
    engine = build_engine()
    for _ in range(10 * SLOT_COUNT):
        engine.add_request(None, [1] * 8)
    assert len(engine.step()) == SLOT_COUNT


@pytest.mark.parametrize("role", list(Role))
@pytest.mark.parametrize("shared_length", [1, 64, 65, 74])
def test_fork_starts_at_the_shared_length(build_engine, role, shared_length):
    engine = build_engine()
    fork = engine.add_fork(role, start_parent(engine), shared_length)
    assert get_cached_token_count(engine, fork) == shared_length


@pytest.mark.parametrize("parent_end", ["abort-after-answer", "abort-before-answer", "max-tokens"])
@pytest.mark.parametrize("supports_sharing", [True, False])
def test_answer_keeps_its_prefix_when_queued_requests_need_the_cache(
    build_engine, monkeypatch, parent_end, supports_sharing
):
    monkeypatch.setattr(pinned_prefix, "supports_block_sharing", lambda _: supports_sharing)
    engine = build_engine(block_count=9)
    parent = start_parent(engine, 70, max_tokens=35 if parent_end == "max-tokens" else 1000)
    queued = engine.add_request(None, range(100, 220), max_tokens=2)
    engine.run_until(lambda: parent.num_tokens == 75)
    if parent_end != "abort-after-answer":
        engine.abort(parent)
        engine.step()
        engine.step()
    answer = engine.add_fork(Role.ANSWER, parent, 70)
    engine.abort(parent)
    assert get_cached_token_count(engine, answer) == (70 if supports_sharing else 64)
    engine.run_until(queued.is_finished)


@pytest.mark.parametrize("is_aborted", [False, True])
def test_parent_pauses_with_its_blocks_while_a_draft_runs(build_engine, is_aborted):
    engine = build_engine()
    parent = start_parent(engine)
    other = engine.add_request(Role.REASONING, PROMPT, choice_id="other")
    draft = engine.add_fork(Role.DRAFT, parent, 70, max_tokens=40)
    engine.run_until(lambda: draft.num_output_tokens >= 3)
    paused_length = parent.num_tokens
    engine.run_until(lambda: draft.num_output_tokens >= 30)
    assert parent.num_tokens == paused_length <= 75 + 3
    assert other.num_output_tokens >= 29
    if is_aborted:
        engine.abort(draft)
    engine.run_until(lambda: parent.num_tokens > paused_length, 4 if is_aborted else 14)
    assert parent.num_preemptions == 0


def test_drafts_complete_when_their_paused_parents_fill_the_cache(build_engine):
    engine = build_engine(block_count=12)
    parents = [engine.add_request(Role.REASONING, PROMPT, 99, name, 0, name) for name in "ab"]
    engine.run_until(lambda: parents[-1].num_tokens >= 75)
    drafts = [
        engine.add_fork(Role.DRAFT, parent, 70, max_tokens=60, cache_salt=parent.cache_salt)
        for parent in parents
    ]
    engine.run_until(lambda: all(draft.is_finished() for draft in drafts), 400)
    assert [draft.num_output_tokens for draft in drafts] == [60, 60]


def test_retained_blocks_expire_when_no_fork_arrives(build_engine):
    engine = build_engine(block_count=9)
    parent = start_parent(engine)
    queued = engine.add_request(None, range(100, 220), max_tokens=2)
    engine.abort(parent)
    engine.run_until(queued.is_finished, max_step_count=20)


def test_idle_engine_uses_no_blocks_and_still_shares_the_finished_parent(build_engine):
    engine = build_engine()
    parent = engine.add_request(Role.REASONING, PROMPT, max_tokens=35)
    engine.run_until_idle()
    assert engine.used_block_count == 0
    assert get_cached_token_count(engine, engine.add_fork(Role.ANSWER, parent, 70)) == 70


def test_prefix_cache_reset_drops_pinned_blocks(build_engine):
    engine = build_engine()
    parent = start_parent(engine)
    probe = engine.add_fork(Role.PROBE, parent, 70)
    engine.abort(parent)
    assert engine.scheduler.reset_prefix_cache()
    assert get_cached_token_count(engine, probe) == 0


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [({"choice_id": "other"}, 64), ({"cache_salt": "other"}, 0), ({"prompt_logprobs": 1}, 0)],
    ids=str,
)
def test_incompatible_fork_does_not_share_blocks(build_engine, options, expected_count):
    engine = build_engine()
    probe = engine.add_fork(Role.PROBE, start_parent(engine), 70, **options)
    assert get_cached_token_count(engine, probe) == expected_count


@pytest.mark.parametrize(("changed_index", "expected_count"), [(20, 16), (66, 64)])
def test_wrong_shared_length_falls_back_to_the_prefix_cache(
    build_engine, changed_index, expected_count
):
    engine = build_engine()
    prompt = list(start_parent(engine).all_token_ids)
    prompt[changed_index] += 1
    probe = engine.add_request(Role.PROBE, prompt, max_tokens=3, shared_length=70)
    assert get_cached_token_count(engine, probe) == expected_count


@pytest.mark.parametrize(("shared_length", "expected_count"), [(239, 239), (130, 130), (70, 64)])
def test_sliding_window_is_shared_only_within_the_margin_behind_the_parent(
    build_engine, shared_length, expected_count
):
    engine = build_engine(sliding_windows=(None, 40))
    probe = engine.add_fork(Role.PROBE, start_parent(engine, 240), shared_length)
    assert get_cached_token_count(engine, probe) == expected_count


def test_sliding_window_is_kept_at_the_position_of_a_long_probe(build_engine):
    engine = build_engine(sliding_windows=(None, 40))
    parent = start_parent(engine)
    probe = engine.add_fork(Role.PROBE, parent, 70, max_tokens=200)
    engine.run_until(probe.is_finished)
    assert get_cached_token_count(engine, engine.add_fork(Role.ANSWER, parent, 70)) == 70


def test_speculative_decoding_disables_block_sharing(build_engine, vllm_config, monkeypatch):
    scheduler = build_engine().scheduler
    assert pinned_prefix.supports_block_sharing(scheduler)
    monkeypatch.setattr(vllm_config, "speculative_config", object())
    assert not pinned_prefix.supports_block_sharing(scheduler)


def test_fork_that_needs_the_whole_cache_does_not_deadlock(build_engine):
    engine = build_engine(block_count=6)  # One is vLLM's null block.
    parent = start_parent(engine, max_tokens=35)
    probe = engine.add_fork(Role.PROBE, parent, 70)
    assert get_cached_token_count(engine, probe) == 64


def test_new_answer_is_not_the_first_preemption_victim(build_engine):
    engine = build_engine(block_count=13)
    other = engine.add_request(None, range(100, 140), max_tokens=120)
    parent = start_parent(engine)
    answer = engine.add_fork(Role.ANSWER, parent, 70, max_tokens=60)
    engine.abort(parent)
    engine.run_until(answer.is_finished)
    assert (answer.num_preemptions, other.num_preemptions) == (0, 1)


@pytest.mark.parametrize(
    ("block_count", "sliding_windows"),
    [(60, (None,)), (120, (None,)), (1000, (None,)), (120, (None, 40))],
    ids=str,
)
def test_forks_recompute_at_most_one_token_under_load(build_engine, block_count, sliding_windows):
    engine = build_engine(block_count, sliding_windows)
    records = simulate_load(engine, seed=block_count, choice_count=30)
    assert engine.used_block_count == 0
    was_preempted = any(request.num_preemptions for request in engine.cached_token_counts)
    assert was_preempted == (block_count < 1000)
    checked = [
        record
        for record in records
        if record.request in engine.cached_token_counts and not record.replaces_preempted_parent
    ]
    assert len(checked) > 0.9 * len(records)
    assert max(count_recomputed_tokens(engine, record) for record in checked) <= 1


@pytest.mark.parametrize(
    ("block_count", "sliding_windows", "supports_sharing"),
    [(20, (None,), True), (40, (None,), False), (50, (None, 40), True), (20, (40,), True)],
    ids=["smallest-cache", "prefix-cache-only", "hybrid", "sliding-window"],
)
def test_load_causes_no_wrong_read_leak_or_deadlock(
    build_engine, monkeypatch, block_count, sliding_windows, supports_sharing
):
    if not supports_sharing:
        monkeypatch.setattr(pinned_prefix, "supports_block_sharing", lambda _: False)
    engine = build_engine(block_count, sliding_windows)
    simulate_load(engine, seed=0, choice_count=20)
    assert engine.used_block_count == 0
    has_partial_hit = any(count % BLOCK_SIZE for count in engine.cached_token_counts.values())
    assert has_partial_hit == supports_sharing


def test_mamba_hybrid_uses_the_prefix_cache_without_leaks(build_engine, vllm_config, monkeypatch):
    monkeypatch.setattr(vllm_config.cache_config, "block_size", BLOCK_SIZE)
    monkeypatch.setattr(vllm_config.cache_config, "mamba_cache_mode", "align", raising=False)
    engine = build_engine(block_count=60, has_mamba=True)
    simulate_load(engine, seed=0, choice_count=20)
    assert engine.used_block_count == 0
    hit_lengths = engine.cached_token_counts.values()
    assert any(hit_lengths) and not any(length % BLOCK_SIZE for length in hit_lengths)
