from itertools import count, pairwise

import numpy as np


def make_trainer(inputs, labels):
    random, sizes, steps = np.random.default_rng(0), list(pairwise([784, 300, 100, 10])), count(1)
    weights = [random.standard_normal(size, np.float32) * (2 / size[0]) ** 0.5 for size in sizes]
    params = weights + [np.zeros(outputs, np.float32) for _, outputs in sizes]
    grads, first, second = ([np.zeros_like(p) for p in params] for _ in range(3))

    def train(batches):
        for rows in batches:
            values, right, t = [inputs[rows]], (np.arange(len(rows)), labels[rows]), next(steps)
            for depth in range(3):
                z = values[-1] @ params[depth]
                z += params[3 + depth]
                values.append(np.maximum(z, 0, out=z) if depth < 2 else z)
            delta = np.exp(z - z.max(axis=1, keepdims=True))
            delta /= delta.sum(axis=1, keepdims=True)
            loss = -np.log(delta[right]).mean()
            delta[right] -= 1
            delta /= len(rows)
            for depth in (2, 1, 0):
                np.matmul(values[depth].T, delta, out=grads[depth])
                delta.sum(axis=0, out=grads[3 + depth])
                if depth:
                    delta = (delta @ params[depth].T) * (values[depth] > 0)
            root = (1 - 0.999**t) ** 0.5
            for p, g, m, v in zip(params, grads, first, second, strict=True):
                m *= 0.9
                m += 0.1 * g
                v *= 0.999
                v += 0.001 * np.square(g, out=g)
                np.sqrt(v, out=g)
                g += 1e-8 * root
                p -= np.divide(m, g, out=g) * (3e-4 * root / (1 - 0.9**t))
        return loss

    return train
