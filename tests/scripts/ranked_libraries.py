"""Trains with batches of 6 on each rank: ranked_libraries.py accelerate|lightning|trainer [RANKS]

RANKS is for Lightning, which starts them itself.
"""

import sys

import torch
from torch.utils.data import DataLoader

ROWS = torch.randn(120, 4, generator=torch.Generator().manual_seed(0))
EPOCHS = 10


def accelerate():
    import accelerate

    accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(4, 4)
    parts = model, torch.optim.SGD(model.parameters(), 0.01), DataLoader(ROWS, 6, shuffle=True)
    model, optimizer, loader = accelerator.prepare(*parts)
    for _ in range(EPOCHS):
        for rows in loader:
            accelerator.backward((model(rows) - rows).square().mean())
            optimizer.step()
            optimizer.zero_grad()


def lightning():
    import lightning

    class Copier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def training_step(self, rows):
            return (self.layer(rows) - rows).square().mean()

        def validation_step(self, rows):
            self.log("loss", self.layer(rows).mean(), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    trainer = lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS, devices=int(sys.argv[2]))
    trainer.fit(Copier(), DataLoader(ROWS, 6, shuffle=True), DataLoader(ROWS, 60))


def trainer():
    import transformers

    data = [{"input_ids": row, "labels": row} for row in ROWS.abs().long()]
    sizes = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=20, n_positions=8)
    settings = transformers.TrainingArguments(
        "checkpoints",
        per_device_train_batch_size=3,
        gradient_accumulation_steps=2,
        num_train_epochs=EPOCHS,
        use_cpu=True,
    )
    transformers.Trainer(transformers.GPT2LMHeadModel(sizes), settings, train_dataset=data).train()


globals()[sys.argv[1]]()
