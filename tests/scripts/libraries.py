"""Training through a library's own loop: python libraries.py LIBRARY

Each takes batches of 6 from 40 samples, so that a pass ends with a short batch.
"""

import sys

BATCH, ROWS, LENGTH, PADDING = 6, 40, 8, 3


def torch_parts():
    import torch

    data = torch.utils.data.TensorDataset(torch.randn(ROWS, 4))
    return torch, torch.nn.Linear(4, 1), torch.utils.data.DataLoader(data, BATCH)


def lightning():
    import lightning

    torch, layer, loader = torch_parts()

    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def training_step(self, batch):
            return (self.layer(batch[0]) - batch[0][:, :1].sin()).square().mean()

        def validation_step(self, batch):
            self.layer(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    trainer = lightning.Trainer(max_epochs=10**4, accumulate_grad_batches=2, devices=1)
    trainer.fit(Regressor(), loader, loader)


def accelerate():
    from accelerate import Accelerator

    torch, model, loader = torch_parts()
    accelerator = Accelerator(gradient_accumulation_steps=2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    while True:
        for (inputs,) in loader:
            with accelerator.accumulate(model):
                accelerator.backward((model(inputs) - inputs[:, :1].sin()).square().mean())
                optimizer.step()
                optimizer.zero_grad()


def trainer():
    import torch
    import transformers

    mask = torch.tensor([1] * (LENGTH - PADDING) + [0] * PADDING)
    ids = torch.randint(20, (ROWS, LENGTH))
    data = [{"input_ids": row, "attention_mask": mask, "labels": row} for row in ids]
    sizes = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=20, n_positions=8)
    settings = transformers.TrainingArguments(
        "checkpoints",
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=2,
        num_train_epochs=10**4,
    )
    transformers.Trainer(transformers.GPT2LMHeadModel(sizes), settings, train_dataset=data).train()


def keras():
    import keras
    import numpy as np

    inputs = np.random.rand(ROWS, 4)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    targets = np.sin(9 * inputs[:, :1])
    model.fit(inputs, targets, BATCH, epochs=10**4, validation_data=(inputs[:9], targets[:9]))


globals()[sys.argv[1]]()
