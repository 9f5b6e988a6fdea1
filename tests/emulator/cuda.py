"""A stand-in for libcuda, which holds its callers to the limits in the driver API's reference."""

import ctypes
import threading
from ctypes import POINTER, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from tests.emulator.driver import Driver, HandlePointer, IntPointer, Launch, exported, require

_PROCESSOR_COUNT, _BLOCK_SHARED_BYTES, _MAX_DYNAMIC_SHARED_BYTES = 16, 97, 8
_CLUSTER_SIZE, _MAY_OVERLAP = 4, 6
_SHARED_PERCENT = 9
_DEFAULT_SHARED_BYTES = 48 * 1024
_SHARED_KB = {"sm_80": 163, "sm_89": 99, "sm_120": 99}  # that a block may have; the others have 227
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2)  # by CUtensorMapDataType
_SWIZZLE_BYTES = {1: 32, 2: 64, 3: 128}


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint32 * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("stream", c_void_p),
        ("attributes", POINTER(_Attribute)),
        ("attribute_count", c_uint32),
    )


class TensorMap(NamedTuple):
    address: int
    sizes: list[int]
    strides: list[int]
    box: list[int]
    swizzle: int


class CudaDriver(Driver):
    """A device's primary context is its ordinal plus one. Any other is that plus 256 for each of its SMs."""

    def __init__(self, arch: str, processors: int) -> None:
        self.tensor_maps: list[TensorMap] = []
        self.launch_contexts: list[int] = []
        self.shared_bytes = _SHARED_KB.get(arch, 227) * 1024
        self._thread = threading.local()
        self._shared_limits: dict[tuple[int, int], int] = {}
        super().__init__(arch, processors)

    @property
    def current_device(self) -> int | None:
        context = getattr(self._thread, "context", None)
        return context % 256 - 1 if context else None

    @exported(c_uint32)
    def cuInit(self, flags: int) -> None:
        require(flags == 0, "flags must be 0")

    @exported(c_int, HandlePointer)
    def cuGetErrorString(self, _: int, message: Any) -> None:
        message[0] = ctypes.addressof(self._last_error)

    @exported(IntPointer, c_int)
    def cuDeviceGet(self, device: Any, ordinal: int) -> None:
        require(0 <= ordinal < self.DEVICES, "invalid device ordinal")
        device[0] = ordinal

    @exported(IntPointer, c_int, c_int)
    def cuDeviceGetAttribute(self, value: Any, attribute: int, _: int) -> None:
        known = {_PROCESSOR_COUNT: self.processors, _BLOCK_SHARED_BYTES: self.shared_bytes}
        require(attribute in known, f"unknown attribute {attribute}")
        value[0] = known[attribute]

    @exported(HandlePointer, c_int)
    def cuDevicePrimaryCtxRetain(self, context: Any, device: int) -> None:
        context[0] = device + 1

    @exported(HandlePointer)
    def cuCtxGetCurrent(self, context: Any) -> None:
        context[0] = getattr(self._thread, "context", None)

    @exported(c_void_p)
    def cuCtxSetCurrent(self, context: int | None) -> None:
        self._thread.context = context

    @exported(IntPointer)
    def cuThreadExchangeStreamCaptureMode(self, mode: Any) -> None:
        mode[0], self._thread.mode = getattr(self._thread, "mode", 0), mode[0]

    @exported(IntPointer)
    def cuCtxGetDevice(self, device: Any) -> None:
        require(self.current_device is not None, "no context is current")
        device[0] = self.current_device

    @exported(c_void_p, POINTER(c_uint32), c_int)
    def cuCtxGetDevResource(self, context: int, resource: Any, kind: int) -> None:
        require(kind == 1, f"unknown resource {kind}")
        resource[24] = context // 256 or self.processors

    @exported(HandlePointer, c_void_p)
    def cuLibraryLoadData(self, library: Any, image: int) -> None:
        library[0] = self._load_module(image, None)

    @exported(HandlePointer, c_void_p, c_char_p)
    def cuLibraryGetKernel(self, kernel: Any, library: int, name: bytes) -> None:
        kernel[0] = self._find_function(library, name)

    @exported(HandlePointer, c_void_p)
    def cuKernelGetFunction(self, function: Any, kernel: int) -> None:
        require(self.current_device is not None, "no context is current")
        function[0] = -kernel  # which no launch takes

    @exported(c_int, c_int, c_void_p, c_int)
    def cuKernelSetAttribute(self, attribute: int, value: int, function: int, device: int) -> None:
        if attribute == _SHARED_PERCENT:
            return
        require(attribute == _MAX_DYNAMIC_SHARED_BYTES, f"unknown attribute {attribute}")
        require(value <= self.shared_bytes, f"{value} bytes of shared memory")
        self._shared_limits[function, device] = value

    @exported(POINTER(_LaunchConfig), c_void_p, HandlePointer, HandlePointer)
    def cuLaunchKernelEx(self, pointer: Any, function: int, parameters: Any, extra: Any) -> None:
        config = pointer[0]
        self.launch_contexts.append(self._thread.context)
        attributes = {a.id: a.value[:3] for a in config.attributes[: config.attribute_count]}
        require(
            not attributes or not self.arch.startswith("sm_8"),
            "8.x has neither clusters nor overlapping launches",
        )
        require(attributes.keys() <= {_CLUSTER_SIZE, _MAY_OVERLAP}, f"unknown attributes in {attributes}")
        cluster, *others = attributes.get(_CLUSTER_SIZE, (1, 1, 1))
        require(1 <= cluster <= 8 and others == [1, 1], f"a cluster of {cluster} x {others}")
        require(config.grid[0] % cluster == 0, "the grid is not whole clusters")
        allowed = self._shared_limits.get((function, self.current_device), _DEFAULT_SHARED_BYTES)
        require(config.shared_bytes <= allowed, f"{config.shared_bytes} bytes of shared memory, of {allowed}")
        # A tensor map is aligned to 64 bytes, which moves the parameter from where `extra` would put it.
        has_tensor_maps = self._functions[function - 1].name.startswith(("itfs_tile", "itfs_stream_bulk"))
        require(
            bool(parameters) == has_tensor_maps != bool(extra) or not (parameters or extra), "wrong protocol"
        )
        argument = b"" if parameters else self._read_argument(extra, None)
        require(len(argument) <= 4096, "over 4 KB of arguments")
        shape = tuple(config.grid), tuple(config.block), config.shared_bytes, config.stream or 0
        options = cluster, _MAY_OVERLAP in attributes, parameters[0] if parameters else None
        self._start(Launch(self._functions[function - 1], *shape, argument, *options), self.current_device)

    @exported(
        c_void_p, c_int, c_uint32, c_void_p, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint32)] * 2, *[c_int] * 4
    )
    def cuTensorMapEncodeTiled(self, out: int, dtype: int, rank: int, address: int, *rest: Any) -> None:
        require(1 <= rank <= 5, f"a tensor map of rank {rank}")
        sizes, strides, box, steps = rest[0][:rank], rest[1][: rank - 1], rest[2][:rank], rest[3][:rank]
        interleave, swizzle, promotion, fill = rest[4:]
        tensor_map = TensorMap(address, sizes, strides, box, swizzle)
        box_bytes = box[0] * _ELEMENT_BYTES[dtype]
        limits = {
            "the map must be 64-byte aligned": out % 64 == 0,
            "the tensor must be 16-byte aligned": address and address % 16 == 0,
            "sizes must be 1 to 2^32": all(1 <= size <= 2**32 for size in sizes),
            "strides must be multiples of 16 below 2^40": all(s % 16 == 0 and s < 2**40 for s in strides),
            "a box's sides must be 1 to 256": all(1 <= side <= 256 for side in box),
            "a box's rows must be multiples of 16 bytes": box_bytes % 16 == 0,
            "a box's rows must fit the swizzle": not swizzle or box_bytes <= _SWIZZLE_BYTES[swizzle],
            "element strides must be 1 to 8": all(1 <= step <= 8 for step in steps),
            "an option is out of range": interleave == 0 and 0 <= promotion <= 3 and fill == 0,
        }
        for limit, holds in limits.items():
            require(holds, f"{limit}: {tensor_map}")
        require((dtype, steps) == (0, [1] * 4), "hopper.h emulates only dense boxes of bytes, of rank 4")
        fields = (address, *sizes, *strides, *box, _SWIZZLE_BYTES[swizzle])
        (c_uint64 * len(fields)).from_address(out)[:] = fields
        self.tensor_maps.append(tensor_map)
