"""Puts problems under a JSON schema that allows only the answer, and no derivation.

Run from the repository root: python -m benchmarks.schema_problems PROBLEMS > OUTPUT.jsonl

PROBLEMS has numeric references, as GSM8K does, or text references and a last paragraph that asks
for "Answer: ", as the BIG-Bench Hard requests do.
"""

import argparse
import json
import re
from typing import Any

from suffice_analysis.datasets.problems import Problem, load_problems
from suffice_engine.answers.boxed_math import canonicalize_answer


def build_row(problem: Problem) -> dict[str, Any]:
    assert problem.answer is not None
    question, _, instruction = problem.messages[-1]["content"].rpartition("\n\n")
    number = canonicalize_answer(problem.answer)
    description = instruction.partition('"Answer: " and ')[2].rstrip(".") or "the number"
    answer: int | str
    if number.lstrip("-").isdecimal():
        answer, answer_schema = int(number), {"type": "integer"}
    else:
        choices = re.findall(r"(?m)^\(([A-Z])\)", question) or description.split(" or ")
        answer, answer_schema = problem.answer, {"type": "string", "enum": choices}
    schema = {
        "type": "object",
        "properties": {"answer": answer_schema},
        "required": ["answer"],
        "additionalProperties": False,
    }
    content = f'{question}\n\nReply with JSON only, with {description} under the key "answer".'
    return {
        "id": problem.id,
        "messages": [{"role": "user", "content": content}],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "answer", "strict": True, "schema": schema},
        },
        "answer": {"answer": answer},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", metavar="PROBLEMS")
    for problem in load_problems(parser.parse_args().problems):
        print(json.dumps(build_row(problem)))


if __name__ == "__main__":
    main()
