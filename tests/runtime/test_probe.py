"""The real bindings, each in its own process, against a driver of a few lines."""

import os
import subprocess
import sys

import pytest

from itfs.toolchain import sources

HIP = """
#include <string.h>
extern "C" int hipGetDeviceCount(int* count) { *count = 1; return STATUS; }
extern "C" int hipGetDevicePropertiesR0600(char* properties, int) {
  strcpy(properties, "Some GPU");
  *(int*)(properties + 388) = 304;
  strcpy(properties + 1160, "gfx942:sramecc+:xnack-");
  return 0;
}
"""
CUDA = """
#include <string.h>
static int init(unsigned) { return STATUS; }
static int count(int* count) { *count = 1; return 0; }
static int get(int* device, int ordinal) { *device = ordinal; return 0; }
static int name(char* name, int, int) { strcpy(name, "Some GPU"); return 0; }
static int attribute(int* value, int id, int) { *value = id == 75 ? 8 : id == 76 ? 9 : 58; return 0; }
extern "C" int cuGetProcAddress_v2(const char* symbol, void** function, int, unsigned long, int*) {
  const struct { const char* symbol; void* function; } table[] = {
      {"cuInit", (void*)init}, {"cuDeviceGetCount", (void*)count}, {"cuDeviceGet", (void*)get},
      {"cuDeviceGetName", (void*)name}, {"cuDeviceGetAttribute", (void*)attribute}};
  *function = nullptr;
  for (auto& row : table) if (!strcmp(row.symbol, symbol)) *function = row.function;
  return 0;
}
"""
VENDORS = {
    "amd": ("hip", "libamdhip64.so", HIP, "'Some GPU', 'gfx942', 304", "hipErrorNoDevice"),
    "nvidia": ("cuda.bindings", "libcuda.so.1", CUDA, "'Some GPU', 'sm_89', 58", "CUDA_ERROR_NO_DEVICE"),
}


@pytest.mark.parametrize("vendor", VENDORS)
def test_the_gpus_are_listed_or_the_drivers_answer_is_given(vendor, tmp_path):
    bindings, soname, source, gpu, no_device = VENDORS[vendor]
    pytest.importorskip(bindings)

    def probe(status):
        command = ["g++", "-shared", "-fPIC", f"-DSTATUS={status}", "-x", "c++", "-", "-o", tmp_path / soname]
        subprocess.run(command, input=source, text=True, check=True)
        code = f"from itfs.runtime import probe; print(*map(tuple, probe.{vendor}_gpus()))"
        env = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": str(sources.root())}
        return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)

    result = probe(0)
    assert result.stdout == f"({gpu})\n", result.stderr
    assert f"itfs.errors.Error: the driver answered {no_device}" in probe(100).stderr
