"""pytest benchmarks/ --benchmark-only"""

import pytest

from benchbed.backends import installed


@pytest.mark.parametrize("batch_size", [100, 512, 1024, 2048])
@pytest.mark.parametrize("weights", ["dense", "sparse"])
@pytest.mark.parametrize("backend", installed())
def test_training(benchbed_case, backend, weights, batch_size):
    assert benchbed_case(backend=backend, weights=weights, batch_size=batch_size)["samples_per_s"]
