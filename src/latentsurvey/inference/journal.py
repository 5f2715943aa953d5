"""Checkpoints, as a journal of a fit's expensive results.

A fit is deterministic, so it resumes by running again and looking up what it has already computed. No
algorithm has to say what its state is between two such results.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# An entry is the point that was asked about, the generator's state afterwards, and then the results.
Entry = list[Tensor]

SECONDS_BETWEEN_CHECKPOINTS = 10.0


class Journal:
    """Replays `earlier` entries, and hands new ones to `write` every so often. With neither it only computes."""

    def __init__(self, earlier: Sequence[Entry] = (), write: Callable[[int, list[Entry]], None] | None = None) -> None:
        self._earlier, self._write = deque(earlier), write
        self._unwritten: list[Entry] = []
        self._written, self._last_write, self._busy = 0, time.monotonic(), False

    def remember(
        self, point: Tensor, generator: torch.Generator, compute: Callable[[], Sequence[Tensor]]
    ) -> list[Tensor]:
        """The tensors that `compute` gives at `point`. They must not be changed afterwards."""
        if self._busy or (self._write is None and not self._earlier):
            return list(compute())
        asked = point.detach().flatten()[:256].cpu().clone()
        if self._earlier:
            known, state, *results = self._earlier.popleft()
            if known.shape == asked.shape and known.allclose(asked, rtol=1e-9, atol=1e-12):
                generator.set_state(state)
                self._written += 1
                return [tensor.to(point.device) for tensor in results]
            # Other hardware has rounded differently and taken another path, so the rest does not apply.
            self._earlier.clear()
        self._busy = True
        try:
            results = list(compute())
        finally:
            self._busy = False
        if self._write is not None:
            self._unwritten.append([asked, generator.get_state(), *(tensor.detach() for tensor in results)])
            if time.monotonic() - self._last_write > SECONDS_BETWEEN_CHECKPOINTS:
                self.flush()
        return results

    def flush(self) -> None:
        if self._write is not None and self._unwritten:
            entries, self._unwritten = self._unwritten, []
            self._write(self._written, entries)
            self._written, self._last_write = self._written + len(entries), time.monotonic()
