"""Reserves as many batch slots for forks as they have recently used."""

_SLOTS_PER_RESERVED_SLOT = 8
WINDOW_STEPS = 512


class SlotReserve:
    """The size is the peak demand of the last one to two windows, and starts at its maximum."""

    def __init__(self, slot_count: int) -> None:
        self._max_size = max(1, slot_count // _SLOTS_PER_RESERVED_SLOT) if slot_count > 1 else 0
        self._previous_peak, self._current_peak, self._step_count = self._max_size, 0, 0

    @property
    def size(self) -> int:
        return min(self._max_size, max(self._previous_peak, self._current_peak))

    def record_step(self, fork_count: int) -> None:
        self._current_peak = max(self._current_peak, fork_count)
        self._step_count += 1
        if self._step_count % WINDOW_STEPS == 0:
            self._previous_peak, self._current_peak = self._current_peak, 0
