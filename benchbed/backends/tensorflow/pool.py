"""With oneDNN on, as it is on most recent CPUs, TensorFlow serves host tensors of 256 KiB or more
from a pool of its own. Turning the pool off would slow some cases, so it is asked instead."""

from collections.abc import Callable

import tensorflow as tf

from benchbed.backends.tensorflow import private
from benchbed.backends.tensorflow.profiler import events, recording

_ALLOCATOR = "mklcpu"


def find_pool() -> "OneDnnPool | None":
    # Asking would start TensorFlow, on the GPU too, where it is only imported (by Keras, say).
    if not private.has_started():
        return None
    pool = OneDnnPool()
    try:
        pool.in_use()
    except ValueError:  # the plain allocator keeps no statistics
        return None
    return pool


class OneDnnPool:
    def in_use(self) -> int:
        return tf.config.experimental.get_memory_info("CPU:0")["current"]

    def requests(self, work: Callable[[], object]) -> list[int]:
        with recording(device_tracer_level=0) as space:
            work()
        sizes = []
        for plane, _, event in events(space):
            if plane.event_metadata[event.metadata_id].name == "MemoryAllocation":
                stats = {plane.stat_metadata[stat.metadata_id].name: stat for stat in event.stats}
                if plane.stat_metadata[stats["allocator_name"].ref_value].name == _ALLOCATOR:
                    sizes.append(stats["requested_bytes"].int64_value)
        return sizes

    def passing_bytes(self, work: Callable[[], object]) -> int:
        tf.config.experimental.reset_memory_stats("CPU:0")
        work()
        counts = tf.config.experimental.get_memory_info("CPU:0")
        return max(0, counts["peak"] - counts["current"])
