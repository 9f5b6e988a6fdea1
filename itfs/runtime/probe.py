"""Asks the vendors' drivers for their GPUs, through the `cuda` and `rocm` extras.

This sees a GPU that the installed torch can't use, which is what `itfs info` must explain. A call
never comes here: it asks torch, so that it runs without either extra.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from itfs.errors import Error


class Gpu(NamedTuple):
    name: str
    arch: str  # the hardware's own, such as sm_89 or gfx942
    processors: int  # SMs or CUs


def nvidia_gpus() -> list[Gpu]:
    with _needing("cuda"):
        from cuda.bindings import driver

        def attribute(name: str, device: object) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return _value(driver.cuDeviceGetAttribute(which, device))

        def describe(ordinal: int) -> Gpu:
            device = _value(driver.cuDeviceGet(ordinal))
            major, minor = (attribute(f"COMPUTE_CAPABILITY_{part}", device) for part in ("MAJOR", "MINOR"))
            name = _text(_value(driver.cuDeviceGetName(256, device)))
            return Gpu(name, f"sm_{major}{minor}", attribute("MULTIPROCESSOR_COUNT", device))

        _value(driver.cuInit(0))
        return [describe(ordinal) for ordinal in range(_value(driver.cuDeviceGetCount()))]


def amd_gpus() -> list[Gpu]:
    with _needing("rocm"):
        from hip import hip

        def describe(ordinal: int) -> Gpu:
            gpu = _value(hip.hipGetDeviceProperties(ordinal))
            return Gpu(_text(gpu.name), _text(gpu.gcnArchName).partition(":")[0], gpu.multiProcessorCount)

        return [describe(ordinal) for ordinal in range(_value(hip.hipGetDeviceCount()))]


@contextmanager
def _needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise Error(f"the `{extra}` extra is not installed") from None
    except RuntimeError as error:  # no driver, or its refusal
        raise Error(str(error)) from None


def _value(result: tuple[Any, ...]) -> Any:
    """Both bindings return a status, then the value if there is one."""
    if result[0] != 0:
        raise Error(f"the driver answered {result[0].name}")
    return result[-1]


def _text(characters: str | bytes) -> str:
    text = characters if isinstance(characters, str) else bytes(characters).decode(errors="replace")
    return text.partition("\0")[0]
