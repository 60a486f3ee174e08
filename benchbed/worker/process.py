"""Settings of the worker's whole process, made before a framework computes anything."""

import ctypes
import multiprocessing.util
import os
import platform
import tempfile
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchbed.probes.environment import THREAD_VARIABLES
from benchbed.sandbox.entry import short_name_for

# Where glibc's fenv_t keeps the control register, in 32-bit words, and its flush-to-zero bits.
_FLUSH_BITS = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}


def keep_sockets_in(folder: Path) -> None:
    """A data loader's processes would each make a folder under TMPDIR, and they are killed before
    they can remove it. They inherit this one instead."""
    usual, tempfile.tempdir = tempfile.tempdir, short_name_for(folder)
    try:
        multiprocessing.util.get_temp_dir()
    finally:
        tempfile.tempdir = usual


def set_threads(threads: int) -> None:
    os.environ.update(thread_variables(threads))
    threadpool_limits(threads)


def thread_variables(threads: int) -> dict[str, str]:
    """TensorFlow, JAX and Accelerate ignore OpenMP's variable, and read their own."""
    return dict.fromkeys(THREAD_VARIABLES, str(threads))


def flush_denormals() -> bool:
    """Adam's moments decay into denormals on rare pixels, which are slow. XLA always flushes
    them, so everyone does. Threads inherit the setting, so it comes before any is started."""
    if platform.libc_ver()[0] != "glibc" or platform.machine() not in _FLUSH_BITS:
        return False
    word, bits = _FLUSH_BITS[platform.machine()]
    libm, environment = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(environment)
    environment[word] |= bits
    return not libm.fesetenv(environment)
