"""Loops in JAX, with batches of 6 from 40 samples: python jax_loops.py LOOP [RATE]"""

import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np

RATE = float(sys.argv[2]) if len(sys.argv) > 2 else 0.01
ROWS = np.random.default_rng(0).normal(size=(40, 4)).astype("float32")


def batches():
    for start in itertools.cycle(range(0, 40, 6)):
        inputs = ROWS[start : start + 6]
        yield inputs, np.sin(inputs[:, 0])


def start():
    first, second = jax.random.split(jax.random.key(0))
    return {"hidden": jax.random.normal(first, (4, 5)), "out": jax.random.normal(second, (5,))}


def loss_of(weights, inputs, targets):
    return jnp.mean((jnp.tanh(inputs @ weights["hidden"]) @ weights["out"] - targets) ** 2)


def moved(weights, gradients):
    return jax.tree.map(lambda weight, gradient: weight - RATE * gradient, weights, gradients)


def update(weights, batch):
    loss, gradients = jax.value_and_grad(loss_of)(weights, *batch)
    return moved(weights, gradients), loss


def eager():
    weights = start()
    for batch in batches():
        weights, _ = update(weights, batch)


def forgetful():
    step, weights = jax.jit(update), start()
    for batch in itertools.islice(batches(), 50):
        step(weights, batch)


def like_a_weight():
    weights = {"hidden": jnp.ones((1, 6)), "out": jnp.ones((6, 1))}
    inputs, targets = ROWS[:6, :1], ROWS[:6, 1:2]
    gradient = jax.jit(jax.grad(lambda w, x, y: jnp.mean((x @ w["hidden"] @ w["out"] - y) ** 2)))
    while True:
        weights = moved(weights, gradient(weights, inputs, targets))


def donated():
    weights, step = start(), jax.jit(update, donate_argnums=0)
    for batch in batches():
        weights, _ = step(weights, batch)


def compiled_gradient():
    weights, gradient = start(), jax.jit(jax.value_and_grad(loss_of))
    for batch in batches():
        weights = moved(weights, gradient(weights, *batch)[1])


def accumulated():
    weights, gradient, data = start(), jax.jit(jax.grad(loss_of)), batches()
    while True:
        parts = [gradient(weights, *next(data)) for _ in range(7)]
        weights = moved(weights, jax.tree.map(lambda *some: sum(some), *parts))


def with_optax_and_evaluation():
    import optax

    optimizer, weights = optax.adam(RATE), start()
    state = optimizer.init(weights)

    @functools.partial(jax.jit, static_argnames="trains")
    def step(state, weights, batch, trains):
        if not trains:
            return loss_of(weights, *batch)
        loss, gradients = jax.value_and_grad(lambda one: loss_of(one, *batch))(weights)
        updates, state = optimizer.update(gradients, state)
        return state, optax.apply_updates(weights, updates), {"error": 1.0, "loss": loss}

    for batch in batches():
        state, weights, _ = step(state, weights, batch, trains=True)
        step(state, weights, (ROWS, ROWS[:, 0]), trains=False)


def with_flax():
    import optax
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 5, rngs=rngs), nnx.BatchNorm(5, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(RATE), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, batch):
        loss, gradients = nnx.value_and_grad(lambda one: jnp.mean(one(batch[0]) ** 3))(model)
        optimizer.update(model, gradients)
        return loss

    for batch in batches():
        step(model, optimizer, batch)


def gathered():
    @jax.jit
    def step(weights, rows, key):
        inputs = rows[jax.random.randint(key, (5,), 0, len(rows))]
        return update(weights, (inputs, inputs[:, 0]))

    weights = start()
    for number in itertools.count():
        weights, _ = step(weights, ROWS, jax.random.PRNGKey(number))


def mapped():
    weights, step = jax.tree.map(lambda one: one[None], start()), jax.pmap(update)
    for inputs, targets in batches():
        weights, _ = step(weights, (inputs[None], targets[None]))


def scanned():
    weights, epoch = start(), jax.jit(functools.partial(jax.lax.scan, update))
    while True:
        weights, _ = epoch(weights, (ROWS.reshape(8, 5, 4), ROWS[:, 0].reshape(8, 5)))


def new_closure():
    weights = start()
    while True:
        weights, _ = jax.jit(lambda one: update(one, (ROWS[:6], ROWS[:6, 0])))(weights)


def static_number():
    step = jax.jit(lambda one, scale: update(one, (scale * ROWS, ROWS[:, 0])), static_argnums=1)
    weights = start()
    for number in itertools.count(1):
        weights, _ = step(weights, 1 / number)


def new_shape():
    weights, step = start(), jax.jit(update)
    for rows in itertools.count(7):
        weights, _ = step(weights, (np.ones((rows, 4)), np.ones(rows)))


globals()[sys.argv[1]]()
