"""Trains on any number of ranks, and prints the job's speed: any_ranks.py [spawn]"""

import os
import sys
import time

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

BATCH, EPOCHS = 128, 8


def train(rank: int, ranks: int) -> None:
    torch.manual_seed(0)
    layers = torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
    model = torch.nn.Sequential(*layers)
    data = TensorDataset(
        torch.randn(32 * BATCH * ranks, 256), torch.arange(32 * BATCH * ranks) % 10
    )
    if ranks > 1:
        torch.distributed.init_process_group("gloo", rank=rank, world_size=ranks)
        model = torch.nn.parallel.DistributedDataParallel(model)
    sampler = DistributedSampler(data, ranks, rank)
    optimizer = torch.optim.AdamW(model.parameters())
    for epoch in range(EPOCHS):
        if epoch == 1:
            began = time.perf_counter()
        sampler.set_epoch(epoch)
        for inputs, labels in DataLoader(data, BATCH, sampler=sampler):
            time.sleep(0.015)  # like a wait for a GPU, which another process cannot slow
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    if rank == 0:
        print("samples/s", (EPOCHS - 1) * len(data) / (time.perf_counter() - began))


if __name__ == "__main__" and "spawn" in sys.argv:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29531")
    torch.multiprocessing.spawn(train, (2,), 2)
elif __name__ == "__main__":
    train(int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1")))
