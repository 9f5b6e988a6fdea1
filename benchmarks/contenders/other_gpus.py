"""itfs with the kernels of other NVIDIA GPUs, forced on this one as PTX."""

import contextlib
import functools
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.contenders import ours
from benchmarks.contenders.base import Contender
from itfs import settings
from itfs.runtime import devices
from itfs.toolchain import cache, sources, tools

# A driver that reports the shared memory of Ada and RTX 50. Its other functions are found in the real one,
# which it is linked with.
_SMALL_SHARED_MEMORY = """
#include <dlfcn.h>
extern "C" int cuDeviceGetAttribute(int* value, int attribute, int device) {
  constexpr int kBytesOfAnSm = 81, kMostBytesOfABlock = 97;
  const auto real = dlsym(dlopen(REAL_DRIVER, RTLD_NOW), "cuDeviceGetAttribute");
  const int status = reinterpret_cast<decltype(&cuDeviceGetAttribute)>(real)(value, attribute, device);
  if (attribute == kBytesOfAnSm) *value = 100 * 1024;
  if (attribute == kMostBytesOfABlock) *value = 99 * 1024;
  return status;
}
"""


@functools.cache
def driver_with_99_kb(real: str) -> Path:
    files = {"driver.cpp": _SMALL_SHARED_MEMORY.encode()}
    flags = ["-shared", "-fPIC", f'-DREAL_DRIVER="{real}"', "driver.cpp", "-Wl,--no-as-needed", real, "-ldl"]

    def build() -> bytes:
        with sources.unpacked(files, "driver") as folder:
            return tools.produce([*settings.cxx(), *flags], folder, "driver.so").binary

    return cache.fetch(cache.entry_name("driver", "99kb", sources.digest(files, flags), "so"), build)


@contextlib.contextmanager
def _with_99_kb(arch: str) -> Iterator[None]:
    torch.cuda.init()
    real = re.findall(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[0]
    with devices.override("cuda", arch, driver_with_99_kb(real)):
        yield


def _forced(name: str, context: partial) -> Contender:
    return Contender(name, ours.moe, needs=("nvidia",), context=context)


MOE = (
    _forced("itfs-compute_90", partial(devices.override, "cuda", "compute_90")),
    _forced("itfs-compute_80", partial(devices.override, "cuda", "compute_80")),
    _forced("itfs-compute_90-99kb", partial(_with_99_kb, "compute_90")),
    _forced("itfs-compute_80-99kb", partial(_with_99_kb, "compute_80")),
)
