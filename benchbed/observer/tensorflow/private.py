"""The observer's uses of TensorFlow's private API. A test fails when one of them goes."""

from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import iterator_ops
from tensorflow.python.eager.polymorphic_function import tracing_compilation


def iterator_class() -> type:
    return iterator_ops.OwnedIterator


def tracing_function() -> tuple[Any, str]:
    """It is given a function's argument types first, and its options last."""
    return tracing_compilation, "_create_concrete_function"


def dataset_of(iterator: Any) -> Any:
    return getattr(iterator, "_dataset", None)


def function_graph(depth: int) -> tuple[Any, bool]:
    """The graph of the innermost of so many nested functions that are being traced, and whether the
    running code is inside a loop of that function. A loop over a data set is a graph of its own."""
    graphs: list[Any] = []
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        graphs.insert(0, graph)
        graph = graph.outer_graph
    functions = [one for one in graphs if not one.is_control_flow_graph]
    if not functions:
        return graph, False
    own = functions[:depth][-1]
    inside = graphs[graphs.index(own) + 1 :]
    return own, any("Cond" not in type(one).__name__ for one in inside)
