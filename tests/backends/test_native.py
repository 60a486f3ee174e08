"""The native backend's kernels compile, and its layout is whole, with no GPU."""

import numpy as np
import pytest
from helpers import needs

from benchbed.backends.native.layout import Card, ResidentPlan, source
from benchbed.data.workloads import Shape
from benchbed.spec import Case
from benchbed.subjects.mlp.models import build_model

HOPPER, SMALL = Card(132, 232_448, True), Card(40, 65_536, False)
SPARSE = {"weights": "sparse", "density": 0.3, "pattern": "random"}
MODELS = [
    {},
    {"hidden": "none", "optimizer": "sgd"},
    {"hidden": "37x5x13", "batch_size": 7} | SPARSE,
]


def plan(card=HOPPER, **axes):
    case = Case(backend="native", **axes)
    return ResidentPlan.fit(case, build_model(case, Shape(9, 784, 10)), card)


def compile_for_hopper(code):
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"kernel.cu", 0, [], [])
    options = [b"--std=c++17", b"--gpu-architecture=sm_90"]
    [status] = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    return int(status), log.decode().strip("\0 \n")


@needs("cuda")
@pytest.mark.parametrize("axes", MODELS)
def test_the_kernels_compile(axes):
    found = plan(**axes)
    for code in (found.source(), source("layers", found.case, {})):
        status, log = compile_for_hopper(code)
        assert status == 0, log


@needs("cuda")
def test_a_broken_kernel_does_not():
    assert compile_for_hopper(plan().source().replace("warp_sum(total)", "absent(total)"))[0]


@pytest.mark.parametrize("axes", MODELS)
def test_every_parameter_has_exactly_one_owner(axes):
    found = plan(**axes)
    owners = found.owners(found.blocks(HOPPER))
    assert np.array_equal(np.sort(owners[owners >= 0]), np.arange(found.model.size))


def test_what_does_not_fit_the_card_takes_the_other_route():
    assert plan(SMALL) is plan(batch_size=512) is plan(hidden="2048x2048") is None
    assert plan(Card(108, 166_912, True), hidden="64x32").blocks(Card(108, 0, True)) <= 108
