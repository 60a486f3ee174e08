"""Do full-size models get a twin's verdict in time, and is a fault on the GPU alone refused?

    python benchmarks/calibrate_twins.py [--models resnet50,gpt2] [--faults none,epsilon]

It needs a GPU, torchvision and transformers. The fault is a wrong epsilon in normalisation.
"""

import argparse
import tempfile
import time
from unittest import mock

import benchbed


def plant(model, device, fault):
    if fault == "epsilon" and device.type == "cuda":
        for layer in model.modules():
            if hasattr(layer, "eps"):
                layer.eps = 1e-2
    return model.to(device).train()


def training(model, loss_of):
    import torch

    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step():
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        optimizer.step()
        return loss

    return benchbed.Step(step, model)


@benchbed.subject(backend="torch", batch_size=64, fault="none")
def resnet50(device, batch_size, fault):
    import torch
    import torchvision

    model = plant(torchvision.models.resnet50(), device, fault)
    images = torch.randn(batch_size, 3, 224, 224, device=device)
    labels = torch.randint(1000, (batch_size,), device=device)
    return training(model, lambda: torch.nn.functional.cross_entropy(model(images), labels))


@benchbed.subject(backend="torch", batch_size=8, fault="none")
def gpt2(device, batch_size, fault):
    import torch
    import transformers

    model = plant(transformers.GPT2LMHeadModel(transformers.GPT2Config()), device, fault)
    words = torch.randint(50257, (batch_size, 512), device=device)
    return training(model, lambda: model(input_ids=words, labels=words).loss)


def calibrate(model: str, faults: str) -> None:
    from benchbed.supervisor import twins

    check_twin, seconds = twins.check_twin, {}

    def timed(host, case, device_bytes):
        began = time.monotonic()
        try:
            return check_twin(host, case, device_bytes)
        finally:
            seconds[case.axes["fault"]] = time.monotonic() - began

    with mock.patch.object(twins, "check_twin", timed), tempfile.TemporaryDirectory() as folder:
        options = {"device": "gpu", "rounds": 1, "seconds": 0.5, "stats": False}
        frame = benchbed.run(f"{__file__}:{model}", fault=faults, out=folder, **options)
    for row in frame.fillna("").itertuples():
        verdict = row.verification or row.status
        print(f"{model}, fault {row.fault}: {verdict} after {seconds.get(row.fault, 0):.1f} s")
        print(f"  {row.reason or row.verification_note}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="resnet50,gpt2")
    parser.add_argument("--faults", default="none,epsilon")
    given = parser.parse_args()
    for name in given.models.split(","):
        calibrate(name, given.faults)
