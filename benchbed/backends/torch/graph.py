"""Mode tuned on a GPU: the whole step, from gather to update, replayed as one CUDA graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle

import torch
from numpy.typing import NDArray
from torch import Tensor

from benchbed.backends.torch.trainer import to_host
from benchbed.backends.torch.tuned import TunedTrainer
from benchbed.spec import Case, Dataset, Model

_SIDE_STREAMS = 3
_STAGING_BUFFERS = 4
_TENSORS_A_LAUNCH = 36  # of the fused optimiser
_VALUES_A_LAUNCH = 300_000  # above which another launch beside it saves more than it costs


class GraphTrainer(TunedTrainer):
    def __init__(self, case: Case, model: Model, data: Dataset) -> None:
        super().__init__(case, model, data)
        self.technique = f"CUDA graph, {self.technique}"
        values = sum(tensor.numel() for tensor in self.stored)
        self.launches = min(1 + values // _VALUES_A_LAUNCH, 1 + _SIDE_STREAMS)
        self.operands = [self._in_pieces(tensors) for tensors in self.operands]
        shape = case.longest_block, case.batch_size
        self.batches = torch.zeros(shape, dtype=torch.int32, device=self.device)
        self.block_losses = torch.zeros(case.longest_block, dtype=self.dtype, device=self.device)
        self.cursor = torch.zeros(1, dtype=torch.int64, device=self.device)
        self.steps_queued = 0
        self.side_streams = [torch.cuda.Stream() for _ in range(_SIDE_STREAMS)]
        self.forks: list[tuple[torch.cuda.Stream, Sequence[Tensor]]] = []
        if case.feed == "stream":
            self.fed = self.gather(torch.arange(case.batch_size))
            self.staging = cycle(
                [
                    ([tensor.cpu().pin_memory() for tensor in self.fed], torch.cuda.Event())
                    for _ in range(_STAGING_BUFFERS)
                ]
            )
        if case.batch_size <= 128:
            # cuBLAS picks a slow kernel for a short batch's weight gradient, and cuBLASLt for a
            # long one's.
            torch.backends.cuda.preferred_blas_library("cublaslt")
        self.graph = self._capture()

    def peak_trace(self) -> None:
        """A replay allocates nothing."""

    def _in_pieces(self, tensors: list[Tensor]) -> list[Tensor]:
        """The fused optimiser gives a thread block 65,536 values, which idles most of a GPU on a
        small model. As views of many short pieces, the same values fill more blocks."""
        total = sum(tensor.numel() for tensor in tensors)
        pieces = max(1, self.launches * _TENSORS_A_LAUNCH - len(tensors))
        length = 2048 * (1 + total // (2048 * pieces))
        return [piece for tensor in tensors for piece in tensor.view(-1).split(length)]

    def update(self) -> None:
        """One launch has too few thread blocks to fill the GPU, so several run side by side."""
        if self.launches == 1:
            super().update()
            return
        for launch in range(1, self.launches):
            with self.off_critical_path():
                self.update_part(*(pieces[launch :: self.launches] for pieces in self.operands))
        self.update_part(*(pieces[:: self.launches] for pieces in self.operands))
        self._join()
        self.constrain()

    @contextmanager
    def off_critical_path(self, *used: Tensor) -> Iterator[None]:
        stream = self.side_streams[len(self.forks) % _SIDE_STREAMS]
        stream.wait_stream(torch.cuda.current_stream())
        self.forks.append((stream, used))  # held, or the allocator would reuse them too soon
        with torch.cuda.stream(stream):
            yield

    def _join(self) -> None:
        for stream, _ in self.forks:
            torch.cuda.current_stream().wait_stream(stream)
        self.forks.clear()

    def differentiate(self, inputs: Tensor, labels: Tensor) -> Tensor:
        loss = super().differentiate(inputs, labels)
        self._join()
        return loss

    def _one_step(self) -> None:
        with self.off_critical_path():
            self.step += 1
        if self.case.feed == "stream":
            inputs, labels = self.fed
        else:
            inputs, labels = self.gather(self.batches.index_select(0, self.cursor)[0])
        loss = self.differentiate(inputs, labels)
        with self.off_critical_path(loss):
            self.block_losses.index_copy_(0, self.cursor, loss[None])
            self.cursor += 1
        self.update()
        self._join()

    def _capture(self) -> torch.cuda.CUDAGraph:
        # Libraries set themselves up in a first step, which cannot be captured. It is undone.
        state = [*self.stored, *self.first, *self.second, self.step]
        initial = [tensor.to("cpu", copy=True) for tensor in state]
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            self._one_step()
        with torch.cuda.graph(graph, stream=stream):
            self._one_step()
        for tensor, values in zip(state, initial, strict=True):
            tensor.copy_(values)
        return graph

    def train(self, batches: NDArray) -> None:
        self.steps_queued = len(batches)
        self.cursor.zero_()
        if self.case.feed == "stream":
            for rows in torch.from_numpy(batches):
                self._feed(rows)
                self.graph.replay()
        else:
            self.batches[: len(batches)].copy_(torch.from_numpy(batches))
            for _ in range(len(batches)):
                self.graph.replay()

    def _feed(self, rows: Tensor) -> None:
        buffers, copied = next(self.staging)
        copied.synchronize()
        for source, pinned, fed in zip((self.inputs, self.labels), buffers, self.fed, strict=True):
            torch.index_select(source, 0, rows, out=pinned)
            fed.copy_(pinned, non_blocking=True)
        copied.record()

    def wait(self) -> NDArray:
        return to_host(self.block_losses[: self.steps_queued])


class GraphPredictor(TunedTrainer):
    """Task infer: the forward pass and its two copies as one graph."""

    def __init__(self, case: Case, model: Model, data: Dataset) -> None:
        super().__init__(case, model, data)
        self.technique = f"CUDA graph, {self.technique}"
        self.given, self.result = (
            torch.zeros(case.batch_size, width, dtype=self.dtype, pin_memory=True)
            for width in (model.layers[0].inputs, model.layers[-1].outputs)
        )
        stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        for queue in (torch.cuda.stream(stream), torch.cuda.graph(self.graph, stream=stream)):
            with queue:  # the first call sets libraries up, which cannot be captured
                logits = self.logits(self.given.to(self.device, non_blocking=True))
                self.result.copy_(logits.contiguous(), non_blocking=True)

    def predict(self, inputs: NDArray) -> NDArray:
        self.given.numpy()[...] = inputs
        self.graph.replay()
        torch.cuda.current_stream().synchronize()
        return self.result.numpy().copy()
