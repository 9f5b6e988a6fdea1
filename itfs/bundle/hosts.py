"""Which processor a bundle's libraries are for. With a cross compiler it is not the builder's."""

from collections.abc import Iterable

HEADER_BYTES = 20

# By ELF's number for each, as `platform.machine()` names them.
_NAMES = {62: "x86_64", 183: "aarch64", 21: "ppc64le", 243: "riscv64", 258: "loongarch64"}


def of_libraries(libraries: Iterable[bytes]) -> set[str]:
    """The processors that these files, or their first HEADER_BYTES, are known to be for."""
    numbers = (int.from_bytes(data[18:20], "little") for data in libraries if data.startswith(b"\x7fELF"))
    return {_NAMES[number] for number in numbers if number in _NAMES}


def of_triple(triple: str) -> str | None:
    """The processor in what a compiler's -dumpmachine prints, such as aarch64-linux-gnu."""
    name = triple.strip().partition("-")[0].replace("powerpc", "ppc")
    return name if name in _NAMES.values() else None
