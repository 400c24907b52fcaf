"""The environment variables of an engine's processes. They keep it on loopback, and from calling home."""

import os
from collections.abc import Sequence
from pathlib import Path

# Another Python's packages, the trainer's ranks, and allocator settings under which neither engine can sleep.
_DROPPED = ("PYTHONPATH", "PYTHONHOME", "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_DROPPED_TOO = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "SGLANG_RETURN_ORIGINAL_LOGPROB")
_DEFAULTS = {
    "VLLM_LOGGING_LEVEL": "WARNING",
    # Otherwise it takes a minute to report a crash, and buries the error.
    "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
    # FlashInfer would fetch kernels from NVIDIA, and vLLM would first test whether it can.
    "FLASHINFER_NO_DOWNLOAD": "1",
    "FLASHINFER_CUBINS_REPOSITORY": "file:///dev/null",
}
_ALWAYS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "PYTHONUNBUFFERED": "1",
}
# Without its HOST_IP, each finds its address by routing a socket to a public name server.
_OWN = {
    "vllm": {
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # The child is that separate process already.
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    },
    "sglang": {"SGLANG_HOST_IP": "127.0.0.1", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"},
}
_ON_CPU = {
    "vllm": {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"},
    "sglang": {"SGLANG_USE_CPU_ENGINE": "1"},
}


def child_variables(engine: str, python: Path, on_gpu: bool, gpus: Sequence[str], threads: int) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _DROPPED + _DROPPED_TOO}
    variables = _DEFAULTS | inherited | _ALWAYS | _OWN[engine] | {"OMP_NUM_THREADS": str(threads)}
    variables["PATH"] = os.pathsep.join([str(python.parent), *os.get_exec_path()])  # For its ninja and compilers.
    if not on_gpu:
        return variables | _ON_CPU[engine] | {"CUDA_VISIBLE_DEVICES": ""}
    return variables | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})
