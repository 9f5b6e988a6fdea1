"""AMD's kernel compilers. The kernels use only clang's builtins, so neither needs ROCm's headers."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from itfs import settings
from itfs.errors import Error
from itfs.log import logger
from itfs.toolchain import tools

RELEASE_COMPILER = "clang 22"
# Code object version 6, the default, would need ROCm 6.3.
FLAGS = ("-std=c++17", "-O3", "-mcode-object-version=5")


def compiler() -> tools.KernelCompiler:
    try:
        return Hiprtc()
    except Error as no_hiprtc:
        try:
            return Clang()
        except Error as no_clang:
            raise Error(f"{no_hiprtc} {no_clang}") from None


def release_compiler() -> tools.KernelCompiler:
    return Clang()


def suffix(arch: str) -> str:
    return "hsaco"


def resources(log: str) -> dict[str, dict[str, int]]:
    """Each kernel's registers, spills, LDS and occupancy, from clang's remarks."""
    labels = {
        "registers": "VGPRs",
        "accumulators": "AGPRs",
        "stack_bytes": "ScratchSize [bytes/lane]",
        "spills": "VGPRs Spill",
        "lds_bytes": "LDS Size [bytes/block]",
        "waves": "Occupancy [waves/SIMD]",
    }
    report = {}
    for section in log.split("Function Name: ")[1:]:
        values = dict(re.findall(r"remark: +([^:\n]+): (\d+)", section))
        report[section.split()[0]] = {
            key: int(values[text]) for key, text in labels.items() if text in values
        }
    return report


class Clang:
    def __init__(self) -> None:
        rocm = settings.rocm_path()
        self._program = tools.locate(
            [*([rocm / "llvm/bin/clang"] if rocm else []), "clang-22", "/opt/rocm/llvm/bin/clang", "clang"],
            "clang was not found: install clang-22 and lld-22, or set ROCM_PATH.",
        )

    def identity(self) -> str:
        return tools.fingerprint(self._program)

    def version(self) -> str:
        return f"clang {tools.run([self._program, '-dumpversion']).strip()}"

    def compile(self, folder: Path, source: str, arch: str, flags: Sequence[str]) -> tools.Output:
        command = [
            *(self._program, "-x", "hip", "--offload-device-only", "--no-gpu-bundle-output"),
            *(f"--offload-arch={arch}", "-nogpulib", "-nogpuinc", *FLAGS, *flags),
            f"-I{Path(source).parent}",
            "-cuid=itfs",  # the default is a hash of the folder's path, which would change the bytes
            *("-Rpass-analysis=kernel-resource-usage", "-fno-caret-diagnostics", source),
        ]
        return tools.produce(command, folder, "kernels.hsaco")


class Hiprtc:
    def __init__(self) -> None:
        try:
            from hip import hip, hiprtc

            hiprtc.hiprtcVersion()  # loads the library; its own number stays the same across releases
            _, release = hip.hipRuntimeGetVersion()
        except (ImportError, RuntimeError) as error:
            raise Error(f"hiprtc is not available ({error}): it needs ROCm and the `rocm` extra.") from None
        self._api: Any = hiprtc
        self._version = f"hiprtc {release // 10**7}.{release // 10**5 % 100}.{release % 10**5}"

    def identity(self) -> str:
        return self._version

    def version(self) -> str:
        return self._version

    def compile(self, folder: Path, source: str, arch: str, flags: Sequence[str]) -> tools.Output:
        options = [f"--offload-arch={arch}", *FLAGS, *flags, f"-I{(folder / source).parent}"]
        logger().debug("running %s on %s with %s", self._version, source, " ".join(options))
        name = os.path.basename(source).encode()
        _, program = self._api.hiprtcCreateProgram((folder / source).read_bytes(), name, 0, [], [])
        try:
            (status,) = self._api.hiprtcCompileProgram(program, len(options), list(map(os.fsencode, options)))
            log = os.fsdecode(self._read(program, "ProgramLog")).rstrip("\0").replace(f"{folder}/", "")
            if status != 0:
                raise Error(f"{self._version} failed on {source} for {arch} with {status.name}:\n{log}")
            binary = self._read(program, "Code")
        finally:
            self._api.hiprtcDestroyProgram(program.createRef())
        (folder / "kernels.hsaco").write_bytes(binary)  # for ITFS_DUMP_DIR
        return tools.Output(binary, log)

    def _read(self, program: object, what: str) -> bytes:
        _, size = getattr(self._api, f"hiprtcGet{what}Size")(program)
        buffer = bytearray(size)
        if size:
            getattr(self._api, f"hiprtcGet{what}")(program, buffer)
        return bytes(buffer)
