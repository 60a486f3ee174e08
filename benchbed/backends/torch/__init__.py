"""The PyTorch adapter."""

from benchbed.spec import Framework

FRAMEWORK = Framework(
    name="torch",
    adapter=f"{__name__}.backend:TorchBackend",
    module="torch",
    preloads=("torch",),
    # torch.optim imports the compiler on first use, which would take seconds in every worker.
    compiler_preloads=("torch._dynamo",),
    libraries=("torch",),
    toolkit=f"{__name__}.toolkit:TorchToolkit",
    has_spinning_threads=True,
    gpu_name="cuda",
    steering=(
        "ATEN_CPU_CAPABILITY",
        "ONEDNN_MAX_CPU_ISA",
        "DNNL_MAX_CPU_ISA",
        "TORCHDYNAMO_DISABLE",
    ),
    caches=("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"),
    caches_made_on_import=("TORCHINDUCTOR_CACHE_DIR",),
)
