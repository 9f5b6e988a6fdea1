"""SGLang on the CPU and on loopback, with no telemetry. It reads these when it is imported."""

import os
import runpy
from pathlib import Path

import pytest
import torch

PLAIN_CPU = Path(__file__).with_name("plain_cpu")

os.environ.update(
    SGLANG_USE_CPU_ENGINE="1",
    CUDA_VISIBLE_DEVICES="",
    SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND="python",
    SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK="1",
    SGLANG_CPU_OMP_THREADS_BIND="0|0",  # two ranks need an entry each, which only sgl_kernel would act on
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    DO_NOT_TRACK="1",
    PYTHONPATH=os.pathsep.join(filter(None, [str(PLAIN_CPU), os.environ.get("PYTHONPATH")])),
)
runpy.run_path(str(PLAIN_CPU / "sitecustomize.py"))


@pytest.fixture(autouse=True)
def eager():
    """SGLang would spend minutes compiling small functions of its own."""
    with torch.compiler.set_stance("force_eager"):
        yield
