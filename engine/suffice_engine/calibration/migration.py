"""Converts older profiles. Version 2 had no drafts, and only levels for mathematical answers.
Version 1 also stored only `rule`, `threshold` and `repeats`.

The literals below are the settings under which every version 1 profile was certified. They must
not follow the defaults of the policy classes.
"""

from typing import Any

from suffice_engine.answers.boxed_math import BOX_OPEN

_COMMON_SETTINGS = {
    "rule": "confidence",
    "repeats": 2,
    "growth": 0.1,
    "max_probe_tokens": 20,
    "max_non_math_probes": 3,
}
_CONFIDENCE_SETTINGS = {"cue": "</think>\n\nThe final answer is " + BOX_OPEN, "gap": 32}
_DOUBT_SETTINGS = {
    "cue": "</think>\n" + BOX_OPEN,
    "gap": 16,
    "doubts": "Wait But Alternatively Therefore Is That Just Yes Yep Yeah",
    "patience": 256,
    "sign_off": "Time to answer.",
}


def migrate_profile(document: Any) -> Any:
    """Return `document` in version 3 if it is older. Invalid parts are left unchanged."""
    match document:
        case {"levels": list(levels)} if document.get("version", 1) == 1:
            return {**document, "version": 3, "levels": list(map(_migrate_level, levels))}
        case {"version": 2}:
            return {**document, "version": 3}
    return document


def _migrate_level(level: Any) -> Any:
    match level:
        case {"rung": dict(candidate)}:
            is_doubt = candidate.get("rule") == "doubt"
            rule_settings = _DOUBT_SETTINGS if is_doubt else _CONFIDENCE_SETTINGS
            return {**level, "rung": _COMMON_SETTINGS | rule_settings | candidate}
    return level
