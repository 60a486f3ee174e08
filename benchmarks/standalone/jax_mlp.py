from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp


def loss_of(params, x, y):
    for weight, bias in params[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    logits = x @ params[-1][0] + params[-1][1]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], axis=1).mean()


@partial(jax.jit, donate_argnums=0)
def run_block(state, inputs, labels, batches):
    def step(state, rows):
        params, m, v, t = state
        loss, g = jax.value_and_grad(loss_of)(params, inputs[rows], labels[rows])
        m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, g)
        v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, g)
        a, b = 3e-4 / (1 - 0.9**t), 1 / (1 - 0.999**t)
        params = jax.tree.map(lambda p, m, v: p - a * m / (jnp.sqrt(b * v) + 1e-8), params, m, v)
        return (params, m, v, t + 1), loss

    return jax.lax.scan(step, state, batches)


def make_trainer(inputs, labels):
    inputs, labels, he = jnp.array(inputs), jnp.array(labels), jax.nn.initializers.he_uniform()
    params = [
        (he(jax.random.key(i), (i, o)), jnp.zeros(o)) for i, o in pairwise([784, 300, 100, 10])
    ]
    state = params, *(jax.tree.map(jnp.zeros_like, params) for _ in range(2)), jnp.float32(1)

    def train(batches):
        nonlocal state
        state, losses = run_block(state, inputs, labels, batches)
        return jax.device_get(losses)[-1]

    return train
