"""Problem files for the analysis commands, with prompts that script the fake model."""

import json

from tests.support.fake_model import Script, build_reasoning

HTML_INJECTION = '<script>document.title = "taken"</script><img src=x onerror="document.title = 1">'
WEATHER_TOOL = {
    "type": "function",
    "function": {"name": "get_weather", "parameters": {"type": "object", "properties": {}}},
}
JSON_FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "reply", "schema": {"type": "object"}},
}


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def build_math_row(answer):
    """Every tenth problem has a confident, incorrect forced answer before the correct ones."""
    second_claim = "surely 9" if answer % 10 == 0 else "maybe 9"
    reasoning = build_reasoning("maybe 3", second_claim, *[f"surely {answer}"] * 6)
    script = Script(f"{HTML_INJECTION} {reasoning}", f"\n{HTML_INJECTION} \\boxed{{{answer}}}")
    return {"problem": str(script), "answer": answer}
