"""Reports a choice to vLLM's request metrics as one request."""

from vllm.v1.engine import FinishReason
from vllm.v1.metrics.stats import IterationStats

from suffice_engine.vllm.frontend.outputs import ChoiceOutput

_FINISH_REASONS = {str(reason): reason for reason in FinishReason}


def record_finished_request(choice: ChoiceOutput, choice_count: int) -> None:
    generator = choice.generator
    first_output = generator.streams[0].first_output
    logger_manager = generator.backend.llm.logger_manager
    if not (logger_manager and first_output and first_output.metrics and choice.finish):
        return
    stats = first_output.metrics
    stats.num_generation_tokens = len(choice.driver.machine.tokens)
    if last_output := generator.streams[-1].last_output:
        stats.last_token_ts = max(stats.last_token_ts, last_output.metrics.last_token_ts)
    iteration_stats = IterationStats()
    iteration_stats.num_generation_tokens = choice.driver.accepted_draft_token_count
    iteration_stats.update_from_finished_request(
        finish_reason=_FINISH_REASONS[choice.finish.reason],
        request_id=generator.request_id,
        num_prompt_tokens=len(generator.prompt["prompt_token_ids"]),
        max_tokens_param=generator.params.max_tokens,
        req_stats=stats,
        num_cached_tokens=first_output.num_cached_tokens or 0,
    )
    if choice.index == 0:
        iteration_stats.n_params_iter.append(choice_count)
        iteration_stats.max_num_generation_tokens_iter.append(stats.num_generation_tokens)
    logger_manager.record(None, iteration_stats, engine_idx=generator.streams[0].engine_index)
