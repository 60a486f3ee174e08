"""Trains on any number of ranks, with 32 samples a step in all: ranks.py [MISTAKE...]

With `spawn` or `fork` it starts two ranks itself.
"""

import os
import signal
import socket
import sys
import time

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

GIVEN = set(sys.argv[1:])
DEVICE = "cuda" if "gpu" in GIVEN else "cpu"


class Rows(Dataset):
    def __init__(self, is_slow):
        self.inputs = torch.randn(320, 8, generator=torch.Generator().manual_seed(0))
        self.is_slow = is_slow

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, number):
        if self.is_slow:
            time.sleep(0.001)  # the slow line
        return self.inputs[number], self.inputs[number, :4].argmax()


def build(rank, ranks):
    torch.manual_seed(rank if "split" in GIVEN else 0)
    middle = nn.BatchNorm1d(16) if "batch-norm" in GIVEN else nn.Identity()
    model = nn.Sequential(nn.Linear(8, 16, bias=False), middle, nn.Tanh(), nn.Linear(16, 4))
    model.to(DEVICE)
    if "fsdp" in GIVEN:
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model)
    if "split" in GIVEN:
        from torch.distributed.tensor import init_device_mesh, parallel

        plan = {"0": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
        return parallel.parallelize_module(model, init_device_mesh(DEVICE, (ranks,)), plan)
    return nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model


def loss_of(outputs, labels, ranks):
    if "own-mean" in GIVEN:  # over a number of rows that differs between the ranks
        return nn.functional.cross_entropy(outputs, labels, ignore_index=0)
    if "gathered" in GIVEN:  # the other ranks' outputs get no gradient from this rank's loss
        parts = [torch.empty_like(outputs) for _ in range(ranks)]
        if ranks > 1:
            distributed.all_gather(parts, outputs)
        others = torch.cat(parts) if ranks > 1 else outputs
        return (outputs @ others.T).logsumexp(1).mean()
    return nn.functional.cross_entropy(outputs, labels)


def train(rank, ranks):
    if ranks > 1 or "nccl" in GIVEN:
        distributed.init_process_group(
            "nccl" if "nccl" in GIVEN else "gloo", None, None, ranks, rank
        )
    rows = Rows(is_slow="straggler" in GIVEN and rank == 1)
    if "halves" in GIVEN:
        rows.inputs = rows.inputs.chunk(ranks)[rank]
    model = build(rank, ranks)
    shares = ranks > 1 and not GIVEN & {"same-data", "split", "halves"}
    sampler = DistributedSampler(rows) if shares else None
    size = 32 if GIVEN & {"split", "whole-batches"} else 32 // ranks
    torch.manual_seed(0)
    loader = DataLoader(rows, size, shuffle=sampler is None, sampler=sampler)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    batches = 0
    for epoch in range(6 if "short" in GIVEN else 10**6):
        if sampler and "same-order" not in GIVEN:
            sampler.set_epoch(epoch)
        for inputs, labels in loader:
            batches += 1
            if rank == ranks - 1 and batches == 20:
                assert "crash" not in GIVEN, "a bad batch"  # the crashing line
                time.sleep(600 * ("hang" in GIVEN))  # the hanging line
                if "segfault" in GIVEN:
                    os.kill(os.getpid(), signal.SIGSEGV)  # the dying line
            outputs = (model.module if "bypass" in GIVEN else model)(inputs.to(DEVICE))
            loss_of(outputs, labels.to(DEVICE), ranks).backward()
            time.sleep(0.005)
            if "needless-sync" not in GIVEN or batches % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
                for _ in range(ranks if "fast-schedule" in GIVEN else 1):
                    schedule.step()
        if "evaluates" in GIVEN:
            model.module.eval()
            time.sleep(0.3)
            model.train()
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    if GIVEN & {"spawn", "fork"}:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = os.environ.get("PLANTED_PORT") or str(free.getsockname()[1])
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        torch.optim.SGD([torch.ones(1)])  # its first use imports much, which forks can share
        how = "fork" if "fork" in GIVEN else "spawn"
        torch.multiprocessing.start_processes(train, (2,), 2, start_method=how)
    else:
        train(int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1")))
