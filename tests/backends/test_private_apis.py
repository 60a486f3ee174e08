"""Each private API that benchbed leans on, used for real, so that its loss is loud."""

import subprocess
import sys

import pytest
from helpers import needs

SCRIPTS = {
    "torch": """
import torch
from benchbed.backends.torch import private
from benchbed.observer.torch import private as observed

ones = torch.ones(2, 2)
assert private.addmm_relu(torch.tensor([-3.0, 1]), ones, ones).tolist() == [[0, 3]] * 2
private.add_scaled([ones], [ones.clone()], 2)
assert ones.mean() == 3
private.fused_adam([ones], [ones.clone()], [0 * ones], [0 * ones], torch.tensor(1.0), 0.5)
assert abs(ones.mean() - 2.5) < 1e-5
assert private.onednn_linear(torch.ones(1, 2), torch.ones(3, 2)).tolist() == [[2, 2, 2]]
assert observed.native_functions().dropout(ones, 1.0, True).sum() == 0
assert observed.batch_fetcher()([5, 6], True, list, False).fetch([1]) == [6]
assert observed.depends_on_mode(torch.nn.BatchNorm1d(2))
leaf = torch.ones(3, requires_grad=True)
result = leaf.tanh()[torch.tensor([0])].sum()
assert sorted(len(one) for one in observed.saved_tensors([result])) == [1, 3]
result.backward()
assert not any(map(torch.is_tensor, observed.saved_tensors([result])))

class Asks(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        return inputs * private.is_in_custom_function()

assert Asks.apply(torch.ones(1, requires_grad=True)) == 1
for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
    with mode():
        assert not private.is_in_custom_function()
assert private.compile_seconds() == 0
torch.compile(lambda x: x + 1, backend="eager")(ones)
assert private.compile_seconds() > 0
""",
    "tensorflow": """
import tensorflow as tf
from benchbed.backends.tensorflow import private

assert not private.has_started()
tf.ones(2)
assert private.has_started()
assert list(private.empty_profile().planes) == []
assert private.uses_onednn() in (True, False)
tf.function(lambda: tf.ones(2))()
assert private.tracing_seconds() > 0

import queue, threading, weakref
private.free_iterators_in_background()
iterator, freed_by = iter(tf.data.Dataset.range(3)), queue.SimpleQueue()
next(iterator)
weakref.finalize(iterator._iterator_resource, lambda: freed_by.put(threading.get_ident()))
del iterator
assert freed_by.get(timeout=30) != threading.get_ident()
""",
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("torch", marks=[needs("torch"), pytest.mark.internals]),
        pytest.param("tensorflow", marks=needs("tensorflow")),
    ],
)
def test_it_is_still_there(name, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPTS[name])
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
