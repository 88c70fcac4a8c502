"""Replay of policies over recordings, and its statistics."""
