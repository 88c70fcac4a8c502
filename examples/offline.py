"""Runs the `inline` policy in vllm.LLM, without a server.

Usage: python examples/offline.py [MODEL [INLINE_SETTINGS_AS_JSON]]
"""

import sys

from vllm import LLM, SamplingParams

from suffice_engine.circuit.statement import Statement

QUESTION = "A baker makes 14 trays of 12 rolls and sells all but 23. How many rolls did she sell?"

if __name__ == "__main__":
    llm = LLM(
        sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM3-3B",
        logits_processors=["suffice_engine.vllm.processors:CircuitProcessor"],
        max_model_len=2048,
        kv_cache_memory_bytes=2**30,
        enforce_eager=True,
    )
    statement = Statement.model_validate_json(sys.argv[2]) if len(sys.argv) > 2 else Statement()
    sampling_params = SamplingParams(max_tokens=1000, extra_args=statement.extra_args())
    print(llm.chat([{"role": "user", "content": QUESTION}], sampling_params)[0].outputs[0].text)
