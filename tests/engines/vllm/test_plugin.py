"""What installing itfs does to vLLM, each time in a fresh process."""

import re
import subprocess
import sys


def run(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_unless_it_is_chosen_it_loads_nothing_and_auto_cannot_see_it():
    run("""
import sys
from vllm import EngineArgs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform

EngineArgs()
with set_current_vllm_config(VllmConfig()):
    assert current_platform.get_moe_backends() == {}
loaded = {name.removeprefix("itfs.") for name in sys.modules if name.startswith("itfs.")}
assert loaded == {"errors", "integrations", "integrations.serving", "integrations.vllm"}, loaded
""")


def test_a_release_whose_hooks_are_gone_is_named_and_still_starts_without_itfs():
    output = run("""
from vllm.model_executor.layers.fused_moe.oracle import int8
from vllm.v1.worker import worker_base
from itfs.integrations.vllm import register

del int8.select_int8_moe_backend, worker_base.WorkerBase
register()

from vllm.config import KernelConfig
KernelConfig()
try:
    KernelConfig(moe_backend="itfs")
except Exception as error:
    print("chosen:", error)
""")
    assert re.search("--moe-backend itfs is not available: .*WorkerBase", output)
    assert re.search("chosen: .*select_int8_moe_backend.*It was tested with vLLM 0.36.0", output)
