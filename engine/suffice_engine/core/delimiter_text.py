"""Matches delimiters in text that arrives in parts, and removes the wrapper around an answer."""


def is_partial_delimiter(text: str, delimiter: str) -> bool:
    """Return True if `text` is a proper prefix of `delimiter`, ignoring leading whitespace."""
    text, delimiter = text.lstrip(), delimiter.lstrip()
    return text != delimiter and delimiter.startswith(text)


def split_trailing_delimiter(text: str, delimiter: str) -> tuple[str, str]:
    """Split `text` before a complete or partial `delimiter` at its end.

    `delimiter` is one tag, optionally preceded by whitespace.
    """
    tag = delimiter.lstrip()
    index = text.rfind(tag[0])
    if index < 0 or not tag.startswith(text[index:].rstrip()):
        index = len(text)
    head = text[:index].removesuffix(delimiter.removesuffix(tag))
    return head, text[len(head) :]


def strip_answer_prefix(text: str, answer_prefix: str) -> str:
    """Remove `answer_prefix`. A grammar replaces its final `>`, so that character is optional."""
    tag = answer_prefix.strip()
    if not (tag and text.lstrip().startswith(tag[:-1])):
        return text
    answer = text.lstrip().removeprefix(tag[:-1]).removeprefix(tag[-1])
    return answer.removeprefix(answer_prefix.partition(tag)[2])


def strip_answer_suffix(text: str, answer_suffix: str) -> str:
    """Remove `answer_suffix`, and whitespace after it, from the end of `text`."""
    tag = answer_suffix.lstrip()
    if not (tag and text.rstrip().endswith(tag)):
        return text
    return text.rstrip().removesuffix(tag).removesuffix(answer_suffix.removesuffix(tag))
