"""The JAX adapter."""

from benchbed.spec import Framework

FRAMEWORK = Framework(
    name="jax",
    adapter=f"{__name__}.backend:JaxBackend",
    module="jax",
    variables={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    sources=("*.txtpb",),
    preloads=("jax",),
    libraries=("jax", "jaxlib"),
    toolkit=f"{__name__}.toolkit:JaxToolkit",
    steering=("JAX_DISABLE_JIT", "JAX_DEBUG_NANS", "JAX_CPU_ENABLE_ASYNC_DISPATCH"),
)
