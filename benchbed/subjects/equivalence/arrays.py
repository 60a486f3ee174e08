"""The leader's arrays on disk, and a follower's distance from them."""

import math
import zlib
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchbed.spec.training import NOT_FINITE, Reading

_SAMPLE_SIZE = 2**16


class LeaderArrays:
    def __init__(self, folder: str, is_leader: bool) -> None:
        self.saves = True  # of several ranks, only the first does
        self._folder, self._is_leader = Path(folder), is_leader

    def _path(self, key: str) -> Path:
        data = key.encode(errors="replace")
        return self._folder / f"{zlib.crc32(data):x}-{zlib.adler32(data):x}.npy"

    def save(self, key: str, values: NDArray) -> None:
        if self.saves:
            np.save(self._path(key), values)

    def load(self, key: str) -> NDArray | None:
        path = self._path(key)
        return np.load(path, mmap_mode="c") if path.exists() else None

    def read(self, key: str, values: NDArray) -> Reading:
        """The leader saves the values. A follower compares them with the leader's."""
        if self._is_leader:
            self.save(key, values)
            return Reading(norm(values))
        leaders = self.load(key)
        if leaders is None or leaders.shape != values.shape:
            return Reading(norm(values), distance=norm(values), scale=0.0)
        overlap = np.vdot(leaders, values).real / max(norm(leaders) ** 2, 1e-60)
        return Reading(norm(values), norm(values - leaders), finite(overlap))


def norm(values: NDArray) -> float:
    if values.size <= _SAMPLE_SIZE:  # BLAS would wake threads that then slow the next step
        return finite(math.sqrt(np.square(np.abs(values), dtype=np.float64).sum()))
    return finite(float(np.linalg.norm(values.ravel())))


def finite(number: float) -> float:
    return float(number) if math.isfinite(number) else NOT_FINITE


def sample(values: NDArray) -> NDArray:
    """A copy of the same numbers in every run, in float64. A small tensor is taken whole."""
    chosen = values.ravel() if values.size <= _SAMPLE_SIZE else values.take(_places(values.size))
    return chosen.real.astype(np.float64)


def sampled_share(shape: list[int]) -> float:
    return min(1.0, _SAMPLE_SIZE / max(1, math.prod(shape)))


@cache
def _places(size: int) -> NDArray:
    return np.sort(np.random.default_rng(0).integers(size, size=_SAMPLE_SIZE))
