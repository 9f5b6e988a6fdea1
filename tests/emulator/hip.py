"""A stand-in for libamdhip64."""

import ctypes
import threading
from ctypes import c_char_p, c_int, c_uint32, c_void_p
from typing import Any

from tests.emulator.driver import Driver, HandlePointer, IntPointer, Launch, exported, require

_PROCESSOR_COUNT = 63
_EXTRA_END = 3
_LDS_KB = {"gfx942": 64, "gfx950": 160}


class HipRuntime(Driver):
    def __init__(self, arch: str, processors: int) -> None:
        self._thread = threading.local()
        super().__init__(arch, processors)

    @property
    def current_device(self) -> int:
        return getattr(self._thread, "device", 0)

    @exported(c_int)
    def hipGetErrorString(self, _: int) -> int:
        return ctypes.addressof(self._last_error)

    @exported(IntPointer)
    def hipGetDevice(self, device: Any) -> None:
        device[0] = self.current_device

    @exported(c_int)
    def hipSetDevice(self, device: int) -> None:
        require(0 <= device < self.DEVICES, "invalid device ordinal")
        self._thread.device = device

    @exported(IntPointer, c_int, c_int)
    def hipDeviceGetAttribute(self, value: Any, attribute: int, _: int) -> None:
        require(attribute == _PROCESSOR_COUNT, f"unknown attribute {attribute}")
        value[0] = self.processors

    @exported(IntPointer)
    def hipThreadExchangeStreamCaptureMode(self, mode: Any) -> None:
        mode[0], self._thread.mode = getattr(self._thread, "mode", 0), mode[0]

    @exported(HandlePointer, c_void_p)
    def hipModuleLoadData(self, module: Any, image: int) -> None:
        module[0] = self._load_module(image, self.current_device)

    @exported(HandlePointer, c_void_p, c_char_p)
    def hipModuleGetFunction(self, function: Any, module: int, name: bytes) -> None:
        function[0] = self._find_function(module, name)

    @exported(c_void_p, *[c_uint32] * 7, c_void_p, HandlePointer, HandlePointer)
    def hipModuleLaunchKernel(self, function: int, *rest: Any) -> None:
        grid, block, (shared_bytes, stream, parameters, extra) = rest[:3], rest[3:6], rest[6:]
        require(not parameters, "only `extra` can say how large the arguments are")
        require(all(g * b < 2**32 for g, b in zip(grid, block, strict=True)), "2^32 threads along one axis")
        require(shared_bytes <= _LDS_KB[self.arch] * 1024, f"{shared_bytes} bytes of LDS")
        argument = self._read_argument(extra, _EXTRA_END)
        launch = Launch(self._functions[function - 1], grid, block, shared_bytes, stream or 0, argument)
        self._start(launch, self.current_device)
