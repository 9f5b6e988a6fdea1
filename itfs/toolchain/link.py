"""Compiles a launcher into a shared library that stands alone."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from itfs import settings
from itfs.catalogue import Target
from itfs.errors import Error
from itfs.toolchain import sources, tools

_COMPILE = (
    *("-std=c++17", "-pipe", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-math-errno"),
    *("-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics", "-fno-stack-protector", "-U_FORTIFY_SOURCE"),
    *(f"-I{folder}" for folder in sources.INCLUDE_FOLDERS),
)
# libc itself is left out, so that its symbols carry no version and a library built here loads on an
# older glibc. libdl and libpthread bring it in, and held dlopen and the threads before glibc 2.34.
_LINK = (
    *("-nodefaultlibs", "-Wl,--no-as-needed", "-l:libdl.so.2", "-l:libpthread.so.0"),
    *("-Wl,--as-needed", "-l:libm.so.6", "-lc_nonshared", "-lgcc"),
    "-Wl,-z,nodelete",  # worker threads and loaded modules outlive a dlclose
    "-s",
)


class Linker:
    """The C++ compiler that CXX names: g++, or one with its flags, such as clang++ and hipcc."""

    def __init__(self) -> None:
        program, *self._arguments = settings.cxx()
        self._program = tools.locate(
            [program],
            f"the C++ compiler {program} was not found. Install it, set CXX to another, "
            "or set ITFS_BUNDLE to a bundle that `itfs build` made on a machine that has one.",
        )

    def identity(self) -> str:
        wrapped = [path for word in self._arguments if (path := shutil.which(word))]  # as in "ccache g++"
        return " ".join(map(tools.fingerprint, [self._program, *wrapped]))

    def version(self) -> str:
        return tools.run([self._program, *self._arguments, "--version"]).partition("\n")[0]

    def command(self, target: Target, source: str, flags: Sequence[str]) -> list[str]:
        # A GPU's launcher only checks and plans. -O1 is barely faster, and far slower to compile.
        command = [self._program, *self._arguments, "-O3" if target.driver == "cpu" else "-Og", *_COMPILE]
        if os.path.basename(self._program).startswith("hipcc"):
            # The launcher is host code. Naming any GPU stops hipcc from searching for one.
            command += ["--offload-arch=gfx90a", "-x", "c++"]
        return [*command, *flags, source, *_LINK]

    def link(self, command: Sequence[str], folder: Path) -> bytes:
        output = tools.produce(command, folder, "launcher.so", {"HIP_PLATFORM": "amd"})
        if not output.binary.startswith(b"\x7fELF"):
            raise Error(f"{self._program} wrote a file that is not a shared library:\n{output.log}")
        return output.binary
