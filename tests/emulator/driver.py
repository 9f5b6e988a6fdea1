"""What the two stand-in drivers share. Each is a shared library whose functions call back into Python."""

import ctypes
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from itfs.catalogue import Config
from tests.emulator.kernels import Edit, build, host_kernel

IntPointer = ctypes.POINTER(ctypes.c_int)
HandlePointer = ctypes.POINTER(ctypes.c_void_p)
Method = TypeVar("Method", bound=Callable[..., Any])

_EMULATED = b"emulated "
_INVALID_VALUE = 1
# Passes on as many integer arguments as any driver function has.
_FORWARDER = """
extern "C" {{
long (*{name}_target)(...);
long {name}(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k, long l) {{
  return {name}_target(a, b, c, d, e, f, g, h, i, j, k, l);
}}
}}"""


class DriverError(Exception):
    """What a real driver would refuse, or a fault in a kernel."""


@dataclass(frozen=True)
class Function:
    name: str
    config: Config | None  # None for a real binary
    image: int  # the binary's address
    device: int | None  # None for a kernel that any device can run


@dataclass(frozen=True)
class Launch:
    function: Function
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    stream: int
    argument: bytes = field(repr=False)
    cluster: int = 1
    overlaps: bool = False
    parameter: int | None = None  # the argument's address, where the driver is not told its size

    @property
    def name(self) -> str:
        return self.function.name


def image_of(config: Config) -> bytes:
    """The binary that stands for a config's emulated kernels."""
    return _EMULATED + " ".join(map(str, (config.op, config.weights, *(config.fixed_n_k or ())))).encode()


def exported(*argument_types: Any) -> Callable[[Method], Method]:
    """Marks a method as one of the library's functions. Returning None means success."""

    def mark(method: Method) -> Method:
        method.__dict__["argument_types"] = argument_types
        return method

    return mark


def require(condition: object, message: str) -> None:
    if not condition:
        raise DriverError(message)


class Driver:
    DEVICES = 2

    def __init__(self, arch: str, processors: int) -> None:
        self.arch, self.processors = arch, processors
        self.launches: list[Launch] = []
        self.edits: tuple[Edit, ...] = ()
        self.runs_kernels = True  # or else launches are only checked and recorded
        self.seed = 0  # of the order in which warps run and copies land
        self._modules: list[tuple[int, int | None]] = []  # (image, device)
        self._functions: list[Function] = []
        self._last_error = ctypes.create_string_buffer(4096)

        names = [name for name in dir(self) if hasattr(getattr(self, name), "argument_types")]
        source = "".join(_FORWARDER.format(name=name) for name in names)
        built = build("driver", {"driver.cpp": source.encode()}, ["-shared", "-fPIC", "driver.cpp"])
        self._folder = tempfile.TemporaryDirectory(prefix="itfs-driver-")
        self.path = shutil.copy(built, self._folder.name)  # each copy has its own targets
        library = ctypes.CDLL(self.path)
        self._callbacks = {name: self._callback(getattr(self, name)) for name in names}
        for name, callback in self._callbacks.items():
            address = ctypes.cast(callback, ctypes.c_void_p).value
            ctypes.c_void_p.in_dll(library, f"{name}_target").value = address

    def _callback(self, method: Any) -> Any:
        def call(*arguments: Any) -> int:
            try:
                return method(*arguments) or 0
            except BaseException as error:  # none can cross the launcher, not even a timeout
                self._last_error.value = str(error).encode()[: len(self._last_error) - 1]
                if len(str(error)) > 400:
                    print(error)  # more than the launcher keeps
                return _INVALID_VALUE

        return ctypes.CFUNCTYPE(ctypes.c_int64, *method.argument_types)(call)

    def _load_module(self, image: int, device: int | None) -> int:
        require(image % 8 == 0, "the image is misaligned")
        self._modules.append((image, device))
        return len(self._modules)

    def _find_function(self, module: int, name: bytes) -> int:
        image, device = self._modules[module - 1]
        config = None
        if ctypes.string_at(image, len(_EMULATED)) == _EMULATED:
            _, op, weights, *sizes = ctypes.string_at(image).decode().split(" ")
            config = Config(op, weights, self.arch, (int(sizes[0]), int(sizes[1])) if sizes else None)
        self._functions.append(Function(name.decode(), config, image, device))
        return len(self._functions)

    def _read_argument(self, extra: Any, end: int | None) -> bytes:
        """The one buffer that the `extra` list of a launch describes."""
        if not extra:
            return b""
        require((extra[0], extra[2], extra[4]) == (1, 2, end), "`extra` is not (pointer, size, end)")
        return ctypes.string_at(extra[1], ctypes.c_size_t.from_address(extra[3]).value)

    def _start(self, launch: Launch, device: int | None) -> None:
        require(launch.function.device in (None, device), "the function belongs to another device")
        require(min(*launch.grid, *launch.block) >= 1, f"an empty grid or block: {launch}")
        require(launch.grid[0] < 2**31 and max(launch.grid[1:]) < 2**16, f"too large a grid: {launch}")
        require(launch.block[0] * launch.block[1] * launch.block[2] <= 1024, f"too large a block: {launch}")
        self.launches.append(launch)
        config = launch.function.config
        if config is None or not self.runs_kernels:
            return
        kernel = host_kernel(config, self.edits, launch.name)
        kernel.restype = ctypes.c_char_p
        shape = (*launch.grid, launch.block[0], launch.cluster, launch.shared_bytes, self.seed)
        argument = ctypes.c_void_p(launch.parameter) if launch.parameter else launch.argument
        fault = kernel(argument, ctypes.c_size_t(len(launch.argument)), (ctypes.c_uint32 * 7)(*shape))
        require(not fault, fault and fault.decode())
