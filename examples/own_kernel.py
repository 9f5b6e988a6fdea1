"""Compiles a kernel of our own and launches it with itfs.Kernel. Needs a GPU and the `cuda` or `rocm` extra.

Any compiler's cubin or HSACO would do, such as the one from `nvcc -cubin -arch=sm_90a scale.cu`.
"""

import ctypes
import sys

import torch

import itfs

THREADS = 256
SOURCE = b"""
extern "C" __global__ void scale(float* out, const float* x, long long n, float by) {
  const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = x[i] * by;
}
"""


def compile_cubin(arch: str) -> bytes:
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(SOURCE, b"scale.cu", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, 1, [f"-arch={arch}".encode()])
    binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, binary)
    return bytes(binary)


def compile_hsaco(arch: str) -> bytes:
    from hip import hiprtc

    _, program = hiprtc.hiprtcCreateProgram(SOURCE, b"scale.hip", 0, [], [])
    hiprtc.hiprtcCompileProgram(program, 1, [f"--offload-arch={arch}".encode()])
    binary = bytearray(hiprtc.hiprtcGetCodeSize(program)[1])
    hiprtc.hiprtcGetCode(program, binary)
    return bytes(binary)


def binaries_for_this_gpu() -> dict[str, bytes]:
    gpu = torch.cuda.get_device_properties()
    if torch.version.hip:
        arch = gpu.gcnArchName.partition(":")[0]
        return {arch: compile_hsaco(arch)}
    arch = "sm_90a" if gpu.major == 9 else f"sm_{gpu.major}0"
    return {arch: compile_cubin(arch)}


def run(binaries: dict[str, bytes], device: str) -> None:
    scale = itfs.Kernel(
        "scale",
        binaries,
        args={"out": torch.Tensor, "x": torch.Tensor, "n": ctypes.c_int64, "by": ctypes.c_float},
    )
    x = torch.arange(1000, dtype=torch.float32, device=device)
    out = torch.zeros_like(x)
    scale(out, x, x.numel(), 2.5, grid=(-(-x.numel() // THREADS),), block=(THREADS,))
    torch.testing.assert_close(out, x * 2.5, rtol=0, atol=0)
    print(f"scale ran on {device}: {out[:4].tolist()} ...")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This example needs a GPU.")
    run(binaries_for_this_gpu(), "cuda")
