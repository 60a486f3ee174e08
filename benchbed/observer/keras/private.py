"""The observer's uses of Keras's private API. A test fails when one of them goes."""

from typing import Any

from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.epoch_iterator import EpochIterator


def epoch_enumeration() -> tuple[type, str]:
    """The generator that gives each step's numbers, with the iterator of the batches."""
    return EpochIterator, "_enumerate_iterator"


def reads_arrays(epochs: Any) -> bool:
    return isinstance(epochs.data_adapter, ArrayDataAdapter)
