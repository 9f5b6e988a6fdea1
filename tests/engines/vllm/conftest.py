"""vLLM on the CPU and on loopback, in this process, with no telemetry. It reads these when it is imported."""

import logging
import os
from pathlib import Path

import pytest

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    CUDA_VISIBLE_DEVICES="",
    TRITON_INTERPRET="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_WORKER_MULTIPROC_METHOD="spawn",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_DISABLED_KERNELS="CPUFp8W8A8BlockLinearKernel,CPUFp8BlockLinearKernel",  # not in the GPU wheel
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    PYTHONPATH=str(Path(__file__).parents[3]),  # where its processes find worker.py
)


@pytest.fixture
def announced(monkeypatch):
    """The lines that the plugin logs in this test."""
    lines = []
    monkeypatch.setattr("itfs.integrations.serving._announced", set())
    monkeypatch.setattr(logging.getLogger("vllm.itfs"), "info", lines.append)
    return lines


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    """What a layer needs of an engine."""
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    from itfs.integrations.vllm import hooks

    hooks.install()
    with set_current_vllm_config(VllmConfig()):
        store = f"file://{tmp_path_factory.mktemp('rank')}/store"
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.initialize_model_parallel(backend="gloo")
    yield
    distributed.cleanup_dist_env_and_memory()
