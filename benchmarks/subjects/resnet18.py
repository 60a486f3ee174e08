"""benchbed faster benchmarks/subjects/resnet18.py

It needs torchvision. The images are so small that on a GPU the time goes to launching kernels.
"""

import torch
import torchvision

import benchbed


@benchbed.subject(backend="torch", batch_size=128)
def resnet18(device, batch_size):
    model = torchvision.models.resnet18(num_classes=10).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    images = torch.randn(4, batch_size, 3, 32, 32).to(device)
    labels = torch.randint(10, (4, batch_size)).to(device)

    def step(batch):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        return loss

    return benchbed.Step(step, model, batches=list(zip(images, labels, strict=True)))
