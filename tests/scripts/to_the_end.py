"""Trains with each loop in turn, and prints a digest of its weights: to_the_end.py LOOP...

Each takes 3 passes over 40 samples in batches of 6, with dropout and shuffling where it can.
"""

import hashlib
import sys

import numpy as np

BATCH, ROWS, EPOCHS = 6, 40, 3
DATA = np.random.default_rng(0).normal(size=(ROWS, 4)).astype("float32")


def torch_parts():
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 4)
    loader = torch.utils.data.DataLoader(torch.from_numpy(DATA), BATCH, shuffle=True)
    return torch, torch.nn.Sequential(*layers), loader


def plain():
    torch, model, loader = torch_parts()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    optimizer = torch.optim.Adam(model.to(device).parameters())
    for _ in range(EPOCHS):
        for rows in loader:
            optimizer.zero_grad()
            (model(rows.to(device)) - 1).square().mean().backward()
            optimizer.step()
    return [weight.detach().cpu() for weight in model.parameters()]


def lightning():
    import lightning

    torch, layers, loader = torch_parts()

    class Copier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = layers

        def training_step(self, rows):
            return (self.layers(rows) - rows).square().mean()

        def validation_step(self, rows):
            self.layers(rows)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    lightning.Trainer(max_epochs=EPOCHS, devices=1, **quiet).fit(Copier(), loader, loader)
    return [weight.detach().cpu() for weight in layers.parameters()]


def trainer():
    import torch
    import transformers

    torch.manual_seed(0)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(20, (ROWS, 8))]
    sizes = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=20, n_positions=8)
    settings = transformers.TrainingArguments(
        "checkpoints", per_device_train_batch_size=BATCH, num_train_epochs=EPOCHS
    )
    model = transformers.GPT2LMHeadModel(sizes)
    transformers.Trainer(model, settings, train_dataset=data).train()
    return [weight.detach().cpu() for weight in model.parameters()]


def fit():
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dropout(0.5)]
    model = keras.Sequential([*layers, keras.layers.Dense(4)])
    model.compile("adam", "mse")
    model.fit(DATA, DATA, BATCH, EPOCHS, verbose=0, validation_data=(DATA, DATA))
    return model.get_weights()


def tape():
    import tensorflow as tf

    weight = tf.Variable(tf.ones((4, 4)))

    @tf.function
    def step(rows):
        with tf.GradientTape() as recording:
            loss = tf.reduce_mean((rows @ weight - rows) ** 2)
        weight.assign_sub(0.01 * recording.gradient(loss, weight))
        return loss

    for rows in tf.data.Dataset.from_tensor_slices(DATA).batch(BATCH).repeat(EPOCHS):
        step(rows)
    return [weight]


def by_hand():
    import jax

    @jax.jit
    def step(weight, rows):
        loss, gradient = jax.value_and_grad(lambda w: ((rows @ w - rows) ** 2).mean())(weight)
        return weight - 0.01 * gradient, loss

    weight = jax.numpy.ones((4, 1))
    for start in list(range(0, ROWS, BATCH)) * EPOCHS:
        weight, _ = step(weight, DATA[start : start + BATCH])
    return [weight]


for name in sys.argv[1:]:
    content = b"".join(np.asarray(weight).tobytes() for weight in globals()[name]())
    print("weights", name, hashlib.sha256(content).hexdigest())
