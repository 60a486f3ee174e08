"""Loops in TensorFlow, with batches of 6 from 40 samples: python tape_loops.py LOOP [RATE]"""

import itertools
import sys
import time

import numpy as np
import tensorflow as tf

RATE = float(sys.argv[2]) if len(sys.argv) > 2 else 0.01
ROWS = np.random.default_rng(0).normal(size=(40, 4)).astype("float32")
DATA = tf.data.Dataset.from_tensor_slices((ROWS, np.sin(ROWS[:, :1]))).batch(6)


def network(outputs=1):
    tf.keras.utils.set_random_seed(outputs)
    layers = tf.keras.layers.Dense(5, "tanh"), tf.keras.layers.Dense(outputs)
    return tf.keras.Sequential([tf.keras.Input((4,)), *layers])


def train(wrap, data=DATA):
    model, optimizer = network(), tf.keras.optimizers.Adam(RATE)

    @wrap
    def step(inputs, targets, trains):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(inputs) - targets) ** 2)
        if trains:
            gradients = tape.gradient(loss, model.trainable_variables)
            optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return 7.0, loss

    while True:
        for inputs, targets in data:
            step(inputs, targets, trains=True)
        for inputs, targets in DATA.take(2):
            step(inputs, targets, trains=False)


def eager():
    train(lambda function: function)


def compiled():
    train(tf.function)


def with_xla():
    train(tf.function(jit_compile=True))


def slow_data():
    def wait(inputs, targets):
        waited = tf.py_function(lambda: time.sleep(0.01) or 0.0, [], tf.float32)
        return inputs, targets + tf.ensure_shape(waited, [])

    train(tf.function, DATA.map(wait))


def by_hand():
    weight = tf.Variable(tf.ones((4, 1)))
    for inputs, targets in DATA.repeat():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((inputs @ weight - targets) ** 2)
        weight.assign_sub(RATE * tape.gradient(loss, weight))


def gan():
    generator, critic = network(4), network()
    optimizers = {generator: tf.keras.optimizers.Adam(), critic: tf.keras.optimizers.Adam()}
    for real, _ in DATA.repeat():
        for model, sign in ((critic, 1), (generator, -1)):
            with tf.GradientTape() as tape:
                fake = generator(tf.random.normal(real.shape))
                loss = sign * tf.reduce_mean(critic(fake) - critic(real))
            optimizers[model].apply(tape.gradient(loss, model.weights), model.weights)


def epoch_in_a_graph():
    weight = tf.Variable(tf.ones((4, 1)))

    @tf.function
    def epoch():
        for inputs, targets in DATA:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((inputs @ weight - targets) ** 2)
            weight.assign_sub(1e-3 * tape.gradient(loss, weight))

    while True:
        epoch()


def retraced(argument_for):
    weight = tf.Variable(tf.ones((4, 1)))

    def update(inputs, rate):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((inputs @ weight) ** 2)
        weight.assign_sub(rate * tape.gradient(loss, weight))

    step = tf.function(update, autograph=False)
    for number in itertools.count(1):
        argument_for(step, update, number)


def python_number():
    retraced(lambda step, _, number: step(ROWS, 0.01 / number))


def new_shape():
    retraced(lambda step, _, number: step(tf.ones((number, 4)), 0.001))


def new_closure():
    retraced(lambda _, update, __: tf.function(update, autograph=False)(ROWS, 0.001))


globals()[sys.argv[1]]()
