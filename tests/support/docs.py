"""Extracts the examples from the documentation, so that tests run them as written."""

import re
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]


def read_code_blocks(page, language):
    """Return the fenced blocks tagged `language` in `page`, a path under the repository root."""
    text = (REPOSITORY_ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
