"""NVIDIA's kernel compilers. An arch named compute_* gives PTX, any other a cubin."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from itfs import settings
from itfs.errors import Error
from itfs.log import logger
from itfs.toolchain import tools

# NVRTC 13 writes a newer ELF ABI, which CUDA 12 drivers may refuse.
RELEASE_COMPILER = "NVRTC 12.9"
FLAGS = ("-std=c++17", "--ptxas-options=-v")


def compiler() -> tools.KernelCompiler:
    return Nvcc() if settings.cuda_compiler() == "nvcc" else Nvrtc()


release_compiler = compiler


def suffix(arch: str) -> str:
    return "ptx" if arch.startswith("compute_") else "cubin"


def resources(log: str) -> dict[str, dict[str, int]]:
    """Each kernel's registers and spilled bytes, from what ptxas printed."""
    pattern = r"Compiling entry function '(\w+)'.*?(\d+) bytes stack.*?(\d+) bytes spill st.*?Used (\d+) reg"
    return {
        name: {"registers": int(registers), "stack_bytes": int(stack), "spills": int(spills)}
        for name, stack, spills, registers in re.findall(pattern, log, re.DOTALL)
    }


class Nvrtc:
    def __init__(self) -> None:
        try:
            from cuda.bindings import nvrtc

            _, major, minor = nvrtc.nvrtcVersion()
        except (ImportError, RuntimeError) as error:
            raise Error(
                f"NVRTC is not available ({error}). "
                "Install this package's `cuda` extra, or set ITFS_CUDA_COMPILER=nvcc."
            ) from None
        self._api: Any = nvrtc
        self._version = f"NVRTC {major}.{minor}"

    def identity(self) -> str:
        return self._version

    def version(self) -> str:
        return self._version

    def compile(self, folder: Path, source: str, arch: str, flags: Sequence[str]) -> tools.Output:
        options = [f"-arch={arch}", "-default-device", *FLAGS, *flags, f"-I{(folder / source).parent}"]
        options.append("--no-source-include")  # or a kernels/ in the working directory would come first
        logger().debug("running %s on %s with %s", self._version, source, " ".join(options))
        _, program = self._api.nvrtcCreateProgram((folder / source).read_bytes(), source.encode(), 0, [], [])
        try:
            (status,) = self._api.nvrtcCompileProgram(program, len(options), list(map(os.fsencode, options)))
            log = os.fsdecode(self._read(program, "ProgramLog")).rstrip("\0").replace(f"{folder}/", "")
            if status != 0:
                raise Error(f"{self._version} failed on {source} for {arch} with {status.name}:\n{log}")
            binary = self._read(program, suffix(arch).upper())
        finally:
            self._api.nvrtcDestroyProgram(program)
        (folder / f"kernels.{suffix(arch)}").write_bytes(binary)  # for ITFS_DUMP_DIR
        return tools.Output(binary, log)

    def _read(self, program: object, what: str) -> bytes:
        _, size = getattr(self._api, f"nvrtcGet{what}Size")(program)
        buffer = bytearray(size)
        getattr(self._api, f"nvrtcGet{what}")(program, buffer)
        return bytes(buffer)


class Nvcc:
    def __init__(self) -> None:
        home = settings.cuda_home()
        named = settings.nvcc() or (home and home / "bin/nvcc")
        self._program = tools.locate(
            [named] if named else ["nvcc", "/usr/local/cuda/bin/nvcc"],
            f"{named or 'nvcc'} was not found. Set ITFS_NVCC or CUDA_HOME, or use ITFS_CUDA_COMPILER=nvrtc.",
        )

    def identity(self) -> str:
        return tools.fingerprint(self._program)

    def version(self) -> str:
        release = re.search(r"release ([\d.]+)", tools.run([self._program, "--version"]))
        return f"nvcc {release[1] if release else '(unknown version)'}"

    def compile(self, folder: Path, source: str, arch: str, flags: Sequence[str]) -> tools.Output:
        kind = suffix(arch)
        command = [self._program, f"-{kind}", f"-arch={arch}", "--expt-relaxed-constexpr", *FLAGS, *flags]
        # nvcc hands its temporary files' names to a shell; a relative folder keeps odd paths out of it.
        return tools.produce(
            [*command, f"-I{Path(source).parent}", source], folder, f"kernels.{kind}", {"TMPDIR": "."}
        )
