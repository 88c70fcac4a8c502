"""64-bit hashes that, unlike `hash`, are the same in every process and can be stored."""

import hashlib


def compute_digest(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).digest()


def compute_key(*values: object) -> str:
    return compute_digest(values).hex()
