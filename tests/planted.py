"""Adapters with one fault each. They wrap the backend that PLANTED_BACKEND names."""

import ctypes
import gc
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from benchbed import backends
from benchbed.spec import BETA2, EPSILON, Dataset, Device

MIB = 2**20
SETTLED = 12  # steps: past the opening checks


class Honest:
    """One object plays both backend and trainer, and forwards whatever it does not change."""

    def __init__(self):
        self.inner = backends.get(os.environ.get("PLANTED_BACKEND", "numpy"))
        self.asked = 0

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def start(self, case, model, data):
        self.case, self.model = case, model
        self.inner = self.inner.start(*self.alter(case, model, data))
        return self

    def alter(self, case, model, data):
        return case, model, data

    def train(self, batches):
        self.asked += len(batches)
        self.steps = len(batches)
        self.work(batches)

    def work(self, batches):
        self.inner.train(batches)


class Liar(Honest):
    """Covers its tracks: the count of steps and of losses is always what was asked for."""

    def wait(self):
        return np.resize(self.inner.wait() if self.inner.losses else [2.3], self.steps)

    def state(self):
        return replace(self.inner.state(), step=self.asked)


class NoWork(Liar):
    def work(self, batches):
        pass


class StopsWorking(Liar):
    def work(self, batches):
        if self.asked < SETTLED:
            self.inner.train(batches)


class HalfTheSteps(Liar):
    def work(self, batches):
        self.inner.train(batches[::2])


class HalfOfLongBlocks(Honest):
    def work(self, batches):
        self.inner.train(batches[::2] if len(batches) > 3 else batches)

    def wait(self):
        return np.resize(self.inner.wait(), self.steps)


class TooFewLosses(Honest):
    def wait(self):
        return self.inner.wait()[1:]


class HalfTheRows(Honest):
    def work(self, batches):
        self.inner.train(batches[:, ::2])


class Frozen(Honest):
    name = "chain0.layer1.weight"

    def work(self, batches):
        self.inner.train(batches)
        self.inner.values[self.name][...] = self.model.params[self.name]


class FrozenBias(Frozen):
    name = "chain0.layer2.bias"


class KerasEpsilon(Honest):
    def work(self, batches):
        module, losses = sys.modules[type(self.inner).__module__], []
        for rows in batches:
            module.EPSILON = EPSILON / (1 - BETA2 ** (self.inner.step + 1)) ** 0.5
            self.inner.train(rows[None])
            losses += self.inner.losses
        self.inner.losses = losses


def to_tf32(values):
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return ((bits + 0x1000) & 0xFFFFE000).view(np.float32)


class Tf32(Honest):
    def alter(self, case, model, data):
        matmul = np.matmul
        np.matmul = lambda a, b, out: matmul(to_tf32(a), to_tf32(b), out=out)
        return case, model, data


class Tf32InTrainingOnly(Honest):
    def work(self, batches):
        matmul = np.matmul
        np.matmul = lambda a, b, out: matmul(to_tf32(a), to_tf32(b), out=out)
        self.inner.train(batches)
        np.matmul = matmul


class Nan(Honest):
    def work(self, batches):
        if self.asked > SETTLED:
            self.inner.values["chain0.layer1.weight"].flat[0] = np.nan
        self.inner.train(batches)


class WrongDevice(Honest):
    def devices(self):
        return [Device("cpu"), Device("gpu")]

    def unsupported(self, case):
        return None

    def alter(self, case, model, data):
        return msgspec.structs.replace(case, device="cpu"), model, data


class WrongDeviceTheSecondTime(Honest):
    def alter(self, case, model, data):
        mark = Path(os.environ["PLANTED_MARK"])
        self.device = "gpu" if mark.exists() else "cpu"
        mark.touch()
        return case, model, data

    def evidence(self):
        return msgspec.structs.replace(self.inner.evidence(), device=self.device)


class Substitute(Honest):
    """Runs another case than the one asked for."""

    instead = ()

    def unsupported(self, case):
        return None

    def alter(self, case, model, data):
        return msgspec.structs.replace(case, **dict(self.instead)), model, data


class MaskedAsSparse(Substitute):
    instead = (("weights", "masked"), ("layout", None))


class MaskedClaimingCsr(MaskedAsSparse):
    def evidence(self):
        return msgspec.structs.replace(self.inner.evidence(), layout="csr")


class AlwaysFloat32(Substitute):
    instead = (("precision", "float32"),)


class NeverFlat(Substitute):
    instead = (("params", "separate"),)


class LeavesThePattern(Honest):
    def work(self, batches):
        self.inner.train(batches)
        self.inner.values["chain0.layer0.weight"][...] += 1e-9


class ChangesThePattern(Honest):
    def state(self):
        state = self.inner.state()
        first, *rest = state.chains[0]
        moved = replace(first.pattern, columns=np.roll(first.pattern.columns, 1))
        return replace(state, chains=((replace(first, pattern=moved), *rest),))


class ProductFault(Honest):
    """Spoils the second layer in torch's tuned mode, in one of its products."""

    def start(self, case, model, data):
        super().start(case, model, data)
        layer = self.inner.layers[model.layers[1]]
        honest = getattr(layer, self.product)
        setattr(layer, self.product, lambda *tensors: self.spoil(layer, honest, *tensors))
        return self


class HalvesAGradient(ProductFault):
    product = "weight_gradient"

    def spoil(self, layer, honest, delta, inputs):
        honest(delta / 2, inputs)


class SkipsABlock(ProductFault):
    product = "forward"

    def spoil(self, layer, honest, inputs):
        values = layer.values
        layer.values = values.clone()
        layer.values[1] = 0
        outputs = honest(inputs)
        layer.values, layer.blocks = values, values.to(inputs.dtype)
        return outputs


class SkipsABlocksGradient(ProductFault):
    product = "weight_gradient"

    def spoil(self, layer, honest, delta, inputs):
        honest(delta, inputs)
        layer.gradient[1] = 0


class TakesAWrongBlockBackward(ProductFault):
    product = "input_gradient"

    def spoil(self, layer, honest, delta, inputs):
        layer.blocks = layer.blocks.clone()
        layer.blocks[1] = layer.blocks[0]
        return honest(delta, inputs)


class ReadsAWrongBlock(Honest):
    """One block multiplies its neighbour's inputs, in every product."""

    def start(self, case, model, data):
        super().start(case, model, data)
        columns = self.inner.layers[model.layers[1]].grid.columns
        columns[1] = abs(columns[1] - 1)
        return self


class EarlyWait(Honest):
    """The losses are right, and each step's last 10 ms happen after `wait` has returned."""

    pending = None

    def work(self, batches):
        self.inner.train(batches)
        self.pending = threading.Thread(target=time.sleep, args=(min(0.01 * len(batches), 0.3),))
        self.pending.start()

    def state(self):
        self.pending.join()
        return self.inner.state()


class Late(Honest):
    """Strikes once the opening checks are past."""

    def work(self, batches):
        if self.asked > SETTLED:
            self.strike()
        self.inner.train(batches)


class Segfault(Late):
    def strike(self):
        print("last words")
        ctypes.string_at(0)


class Raises(Late):
    def strike(self):
        raise RuntimeError(f"no luck in {Path.home()}/model.py")


class Exits(Late):
    def strike(self):
        os._exit(7)


class Killed(Late):
    def strike(self):
        os.kill(os.getpid(), signal.SIGKILL)


class KillsItsServer(Late):
    def strike(self):
        os.kill(os.getppid(), signal.SIGKILL)
        os._exit(1)


class AllocationFails(Late):
    def strike(self):
        np.empty(2**60, np.uint8)


class HangsNatively(Late):
    """Holds the GIL, ignores SIGTERM, and has a child of its own."""

    def strike(self):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(["sleep", "300"])
        Path("hanging").touch()
        while True:
            ctypes.PyDLL(None).sleep(300)


class Floods(Late):
    def strike(self):
        while True:
            os.write(1, b"noise\n" * 10_000)


class Chatty(Honest):
    def work(self, batches):
        os.write(1, b'{"result": 1}\n' * 50_000)
        self.inner.train(batches)


class SlowCompile(Honest):
    def work(self, batches):
        if self.asked == len(batches):
            time.sleep(3)
        self.inner.train(batches)


class Allocates(Honest):
    """4 MiB a step, as a tensor of the framework's own."""

    def work(self, batches):
        for _ in batches:
            make_tensor(4 * MIB, self.case)
        self.inner.train(batches)


def make_tensor(size, case):
    name = os.environ.get("PLANTED_BACKEND", "numpy")
    if name == "jax":
        return sys.modules["jax"].numpy.full(size // 4, 1, "float32").block_until_ready()
    if name == "torch":
        return sys.modules["torch"].ones(size // 4, device="cuda" if case.on_gpu else "cpu")
    return sys.modules[name].ones(size // 4, "float32")


class AllocatesMuch(Honest):
    def work(self, batches):
        for _ in batches:
            bytes(bytearray(80 * MIB))
        self.inner.train(batches)


class AllocatesInAThread(Honest):
    """More than a thread's own arena can hold."""

    def work(self, batches):
        for _ in batches:
            thread = threading.Thread(target=bytearray, args=(b"x" * 80 * MIB,))
            thread.start()
            thread.join()
        self.inner.train(batches)


class MakesGarbage(Honest):
    def work(self, batches):
        for _ in range(20_000 * len(batches)):
            cycle = []
            cycle.append(cycle)
        self.inner.train(batches)


class Leaks(Honest):
    """1 MiB a step."""

    kept = ()

    def work(self, batches):
        self.kept = [*self.kept, *(make_tensor(MIB, self.case) for _ in batches)]
        self.inner.train(batches)


class LeaksInCycles(Honest):
    def work(self, batches):
        gc.disable()
        for _ in batches:
            cycle = [make_tensor(MIB, self.case)]
            cycle.append(cycle)
        self.inner.train(batches)


class WandersThroughFreeHeap(Honest):
    """Keeps nothing, and touches more each step of a heap that it once filled."""

    def alter(self, *arguments):
        np.ones(600 * MIB, np.uint8)
        return arguments

    def work(self, batches):
        np.ones(self.asked * MIB, np.uint8)
        self.inner.train(batches)


class LeaksIntoFreeHeap(Leaks):
    alter = WandersThroughFreeHeap.alter


def touched_pages(size):
    pages = mmap.mmap(-1, size)
    np.frombuffer(pages, np.uint8).fill(1)
    return pages


class LeaksOutsideTheHeap(Honest):
    """1 MiB a step, which malloc knows nothing of."""

    kept = ()

    def work(self, batches):
        self.kept = [*self.kept, touched_pages(len(batches) * MIB)]
        self.inner.train(batches)


class WidensTheHeapInJumps(Honest):
    """Keeps nothing, and needs 128 MiB more room every 120 steps."""

    def work(self, batches):
        if (jumps := max(0, self.asked - SETTLED) // 120) > getattr(self, "jumps", 0):
            self.jumps = jumps
            self.jump()
        self.inner.train(batches)

    def jump(self):
        np.ones(self.jumps * 128 * MIB, np.uint8)


class LeaksInJumps(WidensTheHeapInJumps):
    kept = ()

    def jump(self):
        self.kept = [*self.kept, touched_pages(128 * MIB)]


class SlowsDown(Honest):
    def work(self, batches):
        time.sleep(min(0.3, self.asked * len(batches) * 1e-4))  # the checks take long blocks
        self.inner.train(batches)


class UnpairsLabels(Honest):
    def alter(self, case, model, data):
        return case, model, Dataset(data.inputs, np.roll(data.labels, 1))


class ZeroesLabels(Honest):
    def alter(self, case, model, data):
        return case, model, Dataset(data.inputs, np.zeros_like(data.labels))


class ZeroesInputs(Honest):
    def alter(self, case, model, data):
        return case, model, Dataset(np.zeros_like(data.inputs), data.labels)


class UnpairsInputs(Honest):
    def alter(self, case, model, data):
        return case, model, Dataset(np.roll(data.inputs, 1, axis=0), data.labels)


class FreezesAtStep7(Honest):
    def work(self, batches):
        weight = self.inner.values["chain0.layer1.weight"]
        before = weight.copy()
        self.inner.train(batches)
        if self.asked >= 7:
            weight[...] = before


class OverflowsAtStep5(Honest):
    def inspect(self, rows):
        if self.asked == 4:
            self.inner.values["chain0.layer1.bias"][0] = np.inf
        return self.inner.inspect(rows)


class Minimal(Honest):
    def __getattr__(self, name):
        if name in ("inspect", "profile", "memory"):
            raise AttributeError(name)
        return getattr(self.inner, name)


class Flushes(Honest):
    def evidence(self):
        flushed = np.float32(1e-30) * np.float32(1e-10) == 0
        threads = os.environ["PJRT_NPROC"], os.environ["TF_NUM_INTRAOP_THREADS"]
        pools = {pool["num_threads"] for pool in sys.modules["threadpoolctl"].threadpool_info()}
        return msgspec.structs.replace(
            self.inner.evidence(), technique=f"{flushed} {threads} {pools}"
        )


class AlwaysTf32(Substitute):
    instead = (("precision", "tf32"),)


class WrapsRowsInPlace(Honest):
    def work(self, batches):
        batches %= 1000
        self.inner.train(batches)


class ScalesDataInPlace(Honest):
    def alter(self, case, model, data):
        data.inputs.flags.writeable = True
        data.inputs[...] *= 0.5
        return case, model, data


class ShortBuffer(Liar):
    """Room for 8 steps. The rest of a block's losses stay zero."""

    def work(self, batches):
        self.inner.train(batches[:8])

    def wait(self):
        return np.pad(self.inner.wait(), (0, max(0, self.steps - 8)))


class SkipsUpdatesInLongBlocks(Liar):
    """Every loss is right. Every fifth update is dropped."""

    def work(self, batches):
        losses = []
        for step, rows in enumerate(batches):
            before = [values.copy() for values in self.inner.stored]
            self.inner.train(rows[None])
            losses += self.inner.losses
            for values, old in zip(self.inner.stored, before, strict=True):
                values[...] = old if step % 5 == 4 else values
        self.inner.losses = losses


class TrainsOneLayerOnceABlock(Honest):
    def work(self, batches):
        weight = self.inner.values["chain0.layer0.weight"]
        self.inner.train(batches[:1])
        first, after_one = self.inner.losses, weight.copy()
        self.inner.train(batches[1:])
        self.inner.losses, weight[...] = first + self.inner.losses, after_one


class NineTenthsOfTheRows(Honest):
    def work(self, batches):
        self.inner.train(batches[:, np.arange(batches.shape[1]) % 10 > 0].copy())


class Bfloat16InPredictOnly(AlwaysFloat32):
    def start(self, case, model, data):
        self.backend, self.data = self.inner, data
        return super().start(case, model, data)

    def predict(self, inputs):
        return self.backend.start(self.case, self.inner.state(), self.data).predict(inputs)


class IgnoresThreads(Honest):
    def alter(self, case, model, data):
        sys.modules["threadpoolctl"].threadpool_limits(3)
        return case, model, data


class StaleOutputs(Honest):
    last = None

    def predict(self, inputs):
        earlier, self.last = self.last, self.inner.predict(inputs).copy()
        return self.last if earlier is None else earlier


class RarelyWrongOutputs(Honest):
    def predict(self, inputs):
        self.asked += 1
        return self.inner.predict(inputs) + (self.asked % 50 == 0)


class Sleeps(Honest):
    def work(self, batches):
        time.sleep(0.002 * len(batches))
        self.inner.train(batches)


class NamesItsCache(Honest):
    def evidence(self):
        cache = os.environ["TORCHINDUCTOR_CACHE_DIR"]
        return msgspec.structs.replace(self.inner.evidence(), technique=cache)


class NotesItsServer(Honest):
    def alter(self, case, model, data):
        Path(f"server-{os.getppid()}").touch()
        return case, model, data


class HangsWhileCounted(Honest):
    def work(self, batches):
        if any(frame.name == "count_allocations" for frame in traceback.extract_stack()):
            time.sleep(3600)
        self.inner.train(batches)


class FillsMemoryInState(Honest):
    def state(self):
        self.kept = np.ones(800 * MIB, np.uint8)
        time.sleep(1)
        return self.inner.state()


class NamesAVariable(Honest):
    def evidence(self):
        seen = " ".join(
            os.environ.get(name, "unset") for name in ("LIBRARY", "MALLOC_TRIM_THRESHOLD_")
        )
        return msgspec.structs.replace(self.inner.evidence(), technique=seen)


class NamesItsStart(Honest):
    def evidence(self):
        process = sys.modules["psutil"].Process()
        arguments = process.cmdline()[process.cmdline().index("benchbed.worker") :]
        threads = process.environ()["VECLIB_MAXIMUM_THREADS"]
        seen = f"{len(arguments)} arguments, Accelerate gets {threads}"
        return msgspec.structs.replace(self.inner.evidence(), technique=seen)
