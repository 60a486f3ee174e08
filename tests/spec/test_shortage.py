"""The figures in the frameworks' messages, and the cause that follows from them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchbed.observer.memory.errors import figures_in
from benchbed.observer.memory.shortage import Circumstances
from benchbed.spec.shortage import Cause, Shortage

MIB, GIB = 2**20, 2**30
TORCH = (
    "CUDA out of memory. Tried to allocate {} GiB. GPU 0 has a total capacity of 16.00 GiB of "
    "which {} GiB is free. Process 7 has 9.00 GiB memory in use. Of the allocated memory {} GiB is "
    "allocated by PyTorch, and {} GiB is reserved by PyTorch but unallocated. If reserved but"
)


@pytest.mark.parametrize(
    ("message", "requested"),
    [
        (TORCH.format(1.5, 0, 0, 0), 1.5 * GIB),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes.", 4096),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 512.00MiB.", 512 * MIB),
        ("RESOURCE_EXHAUSTED: Out of memory allocating 8796093022208 bytes.", 2**43),
        ("Out of memory allocating 8,000,000 bytes (allocated so far: 512 bytes).", 8_000_000),
        ("Unable to allocate 745. GiB for an array with shape (100000000000,)", 745 * GIB),
        ("OOM when allocating tensor with shape[64,100] and type float on /job:localhost", 25600),
        ("CUDA error: out of memory", None),
    ],
)
def test_the_request_is_read_from_each_frameworks_message(message, requested):
    assert figures_in(message).get("requested") == requested


@given(st.lists(st.sampled_from([*TORCH.split(), "1,", "2.", "KiB", "allocating", "shape[]"])))
def test_any_message_gives_an_explanation(words):
    figures = figures_in(" ".join(words))
    assert Shortage(on_gpu=True, activity="forward", steps=0, **figures).explain()


def shortage(requested, free, in_use, unused=0, activity="forward", **facts):
    figures = figures_in(TORCH.format(requested, free, in_use, unused))
    return Shortage(on_gpu=True, activity=activity, steps=0, **figures, **facts)


@pytest.mark.parametrize(
    ("found", "cause"),
    [
        (shortage(1, 0.4, 15), Cause.BATCH),
        (shortage(0.1, 0.05, 15, 0.3), Cause.BATCH),  # a few fragments are usual
        (shortage(0.1, 0.05, 14.4), Cause.BATCH),  # and so is a desktop on the card
        (shortage(1, 0.4, 15, least=17 * GIB), Cause.MODEL),
        (shortage(1, 0.4, 15, activity="building"), Cause.MODEL),
        (shortage(1, 0.4, 15, grown=9 * GIB), Cause.LEAK),
        (shortage(1, 0.4, 15, grown=GIB), Cause.BATCH),
        (shortage(1, 0.4, 10, 5), Cause.FRAGMENTATION),
        (shortage(7, 0.4, 10, 5), Cause.BATCH),  # it would not fit in one piece either
        (shortage(1, 0.4, 6), Cause.OTHER_PROCESS),
        (shortage(1, 4, 5.5, limit=6 * GIB), Cause.BATCH),  # the limit came first
        (shortage(1, 0.4, 15, activity="optimiser", least=13 * GIB), Cause.UPDATE),
        (shortage(1, 0.4, 15, activity="evaluation"), Cause.EVALUATION),
        (shortage(1, 0.4, 15, parts={"data": 12 * GIB}), Cause.DATA),
        (shortage(1, 0.4, 15, activity="everything else"), Cause.UNKNOWN),
        (shortage(99, 15, 0.4, activity="everything else"), Cause.REQUEST),
        (shortage(99, 15, 0.4), Cause.BATCH),
    ],
)
def test_the_causes_are_told_apart(found, cause):
    assert found.cause == cause


@pytest.mark.parametrize(
    ("levels", "grown"),
    [([10, 20, 30, 40], 30 + 2 * 10), ([10, 10, 90, 90], 0), ([10, 90], 0), ([50, 10, 50, 10], 0)],
)
def test_only_a_steady_rise_is_a_leak(levels, grown):
    circumstances = Circumstances()
    circumstances.steps = lambda: 6
    circumstances.own_facts = dict
    for step, level in enumerate(levels, 1):
        circumstances.note_level(step, level)
    assert Shortage(**circumstances.at(None, on_gpu=False)).grown == grown
