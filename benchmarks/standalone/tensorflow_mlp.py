import keras
import tensorflow as tf


def make_trainer(inputs, labels):
    inputs, labels = tf.constant(inputs), tf.constant(labels)
    layers = [keras.layers.Dense(width, "relu") for width in (300, 100)]
    model = keras.Sequential([keras.Input((784,)), *layers, keras.layers.Dense(10)])
    optimizer = keras.optimizers.Adam(3e-4, epsilon=1e-8)
    optimizer.build(model.trainable_variables)

    @tf.function(jit_compile=True)
    def run_block(batches):
        loss = 0.0
        for rows in batches:
            with tf.GradientTape() as tape:
                logits, y = model(tf.gather(inputs, rows)), tf.gather(labels, rows)
                loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
            optimizer.apply(tape.gradient(loss, model.trainable_variables))
        return loss

    return lambda batches: run_block(tf.constant(batches)).numpy()
