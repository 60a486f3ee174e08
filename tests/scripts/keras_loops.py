"""Keras on any backend, with batches of 6 from 40 samples: python keras_loops.py LOOP"""

import itertools
import sys
import time

import keras
import numpy as np

ROWS = np.random.default_rng(0).normal(size=(40, 4)).astype("float32")
TARGETS = np.sin(ROWS[:, :1])
FOR_EVER = {"epochs": 10**6, "verbose": 0}


def network(kind=keras.Sequential):
    model = kind([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def single_batches():
    model = network()
    for start in itertools.cycle(range(0, 40, 6)):
        model.predict_on_batch(ROWS)
        model.train_on_batch(ROWS[start : start + 6], TARGETS[start : start + 6])


def folds():
    while True:
        network().fit(ROWS, TARGETS, 6, verbose=0)


def own_step():
    class Own(keras.Sequential):
        def train_step(self, *arguments):
            return super().train_step(*arguments)

    network(Own).fit(ROWS, TARGETS, 6, **FOR_EVER)


def slow_dataset():
    class Slow(keras.utils.PyDataset):
        def __len__(self):
            return 7

        def __getitem__(self, index):
            time.sleep(0.01)
            return ROWS[6 * index : 6 * index + 6], TARGETS[6 * index : 6 * index + 6]

    network().fit(Slow(), shuffle=False, **FOR_EVER)


def slow_generator():
    def batches():
        for start in itertools.cycle(range(0, 40, 6)):
            time.sleep(0.01)
            yield ROWS[start : start + 6], TARGETS[start : start + 6]

    network().fit(batches(), steps_per_epoch=7, **FOR_EVER)


def validated():
    class Logger(keras.callbacks.Callback):
        async_safe = True

        def on_train_batch_end(self, batch, logs=None):
            time.sleep(0.003)

    data = np.tile(ROWS, (10, 1)), np.tile(TARGETS, (10, 1))
    network().fit(ROWS, TARGETS, 6, validation_data=data, callbacks=[Logger()], **FOR_EVER)


globals()[sys.argv[1]]()
