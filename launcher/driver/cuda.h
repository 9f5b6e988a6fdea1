// The CUDA driver (12.0 or later), found at run time. A call stays in its caller's context if that is
// on the right device, and otherwise uses the device's primary one. Kernels belong to no context.
#pragma once
#include "driver/driver.h"

namespace itfs {

namespace cuda {

constexpr int kProcessorCount = 16, kBlockSharedBytes = 97;  // attributes of a device
constexpr int kMaxDynamicSharedBytes = 8;                    // of a function
constexpr int kClusterSize = 4, kMayOverlap = 6;             // attributes of a launch
constexpr int kSharedPercent = 9;  // of a function: how it divides shared memory and L1 cache
constexpr int kRelaxedCapture = 2;

struct LaunchAttribute {
  int id;
  alignas(8) u32 value[16];
};

struct LaunchConfig {
  u32 grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  u32 attribute_count;
};

// Each returns a status. Handles are declared as void*, and enums as int.
#define ITFS_CUDA_FUNCTIONS(X)                                                                            \
  X(cuInit, u32)                                                                                          \
  X(cuGetErrorString, int, const char**)                                                                  \
  X(cuDeviceGet, int*, int)                                                                               \
  X(cuDeviceGetAttribute, int*, int, int)                                                                 \
  X(cuDevicePrimaryCtxRetain, void**, int)                                                                \
  X(cuCtxGetCurrent, void**)                                                                              \
  X(cuCtxSetCurrent, void*)                                                                               \
  X(cuThreadExchangeStreamCaptureMode, int*)                                                              \
  X(cuCtxGetDevice, int*)                                                                                 \
  X(cuLibraryLoadData, void**, const void*, int*, void**, u32, int*, void**, u32)                         \
  X(cuLibraryGetKernel, void**, void*, const char*)                                                       \
  X(cuKernelGetFunction, void**, void*)                                                                   \
  X(cuKernelSetAttribute, int, int, void*, int)                                                           \
  X(cuLaunchKernelEx, const LaunchConfig*, void*, void**, void**)                                         \
  X(cuTensorMapEncodeTiled, void*, int, u32, const void*, const u64*, const u64*, const u32*, const u32*, \
    int, int, int, int)

// A context's share of the device, of which only the SMs are asked for.
struct Resource {
  int type;
  u8 internal[92];
  u32 processors;
  u8 rest[156];
};
constexpr int kProcessorResource = 1;

static struct {
  void* library;
  int (*cuCtxGetDevResource)(void*, Resource*, int);  // null before CUDA 12.4, which brought green contexts
#define ITFS_DECLARE(name, ...) int (*name)(__VA_ARGS__);
  ITFS_CUDA_FUNCTIONS(ITFS_DECLARE)
} api;

struct Device {
  void* context;
  int handle, processors, shared_bytes;
};

static void* module;

static Device devices[kMaxDevices];

inline int check(int result, const char* what) {
  if (!result) return 0;
  const char* message = nullptr;
  api.cuGetErrorString(result, &message);
  return fail(ITFS_STATUS_DRIVER_ERROR, "%s: %s (CUDA error %d)", what, message ? message : "unknown",
              result);
}

#define ITFS_CUDA(function, ...) \
  ITFS_TRY(::itfs::cuda::check(::itfs::cuda::api.function(__VA_ARGS__), #function))

inline int load_driver() {
  if (api.library) return 0;
  void* library = dlopen(*driver_path ? driver_path : "libcuda.so.1", RTLD_NOW);
  if (!library) return fail(ITFS_STATUS_DRIVER_ERROR, "the NVIDIA driver is not installed: %s", dlerror());
#define ITFS_FIND(name, ...) ITFS_TRY(find_symbol(library, #name, api.name));
  ITFS_CUDA_FUNCTIONS(ITFS_FIND)
  api.cuCtxGetDevResource =
      reinterpret_cast<decltype(api.cuCtxGetDevResource)>(dlsym(library, "cuCtxGetDevResource"));
  ITFS_CUDA(cuInit, 0);
  api.library = library;
  return 0;
}

inline int load_device(int ordinal) {
  const Loading loading;
  Device& device = devices[ordinal];
  if (device.context) return 0;
  ITFS_TRY(load_driver());
  void* context;
  ITFS_CUDA(cuDeviceGet, &device.handle, ordinal);
  ITFS_CUDA(cuDeviceGetAttribute, &device.processors, kProcessorCount, device.handle);
  ITFS_CUDA(cuDeviceGetAttribute, &device.shared_bytes, kBlockSharedBytes, device.handle);
  ITFS_CUDA(cuDevicePrimaryCtxRetain, &context, device.handle);
  store_release(device.context, context);
  return 0;
}

// Loading is no part of a graph, so a first call may do it during a capture.
class OutsideCapture {
 public:
  OutsideCapture() { api.cuThreadExchangeStreamCaptureMode(&mode_); }
  ~OutsideCapture() { api.cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  int mode_ = kRelaxedCapture;
};

}  // namespace cuda

class Gpu {
 public:
  ~Gpu() {
    if (switched_) cuda::api.cuCtxSetCurrent(previous_);
  }

  int open(int device, void* stream) {
    ITFS_REQUIRE(device >= 0 && device < kMaxDevices, "device must be 0 to %d, got %d", kMaxDevices - 1,
                 device);
    if (!load_acquire(cuda::devices[device].context)) ITFS_TRY(cuda::load_device(device));
    device_ = device;
    stream_ = stream;
    const cuda::Device& own = cuda::devices[device];
    processors_ = own.processors;
    ITFS_CUDA(cuCtxGetCurrent, &previous_);
    if (previous_ == own.context) return 0;
    int handle = -1;
    if (previous_) ITFS_CUDA(cuCtxGetDevice, &handle);
    switched_ = handle != own.handle;
    if (switched_) {
      ITFS_CUDA(cuCtxSetCurrent, own.context);
    } else if (cuda::api.cuCtxGetDevResource) {
      cuda::Resource share = {};
      ITFS_CUDA(cuCtxGetDevResource, previous_, &share, cuda::kProcessorResource);
      processors_ = share.processors;
    }
    return 0;
  }

  int processors() const { return processors_; }
  int shared_bytes() const { return cuda::devices[device_].shared_bytes; }

  int launch(Kernel& kernel, const Shape& shape, const void* parameters, u64 bytes) {
    if (!load_acquire(kernel.functions[device_])) ITFS_TRY(load(kernel));
    if (shape.shared_bytes > load_shared_limit(kernel))
      ITFS_TRY(raise_shared_limit(kernel, shape.shared_bytes));
    cuda::LaunchAttribute attributes[2];
    cuda::LaunchConfig config = {{shape.grid[0], shape.grid[1], shape.grid[2]},
                                 {shape.block[0], shape.block[1], shape.block[2]},
                                 u32(shape.shared_bytes),
                                 stream_,
                                 attributes,
                                 0};
    if (shape.overlaps && kCanOverlap) attributes[config.attribute_count++] = {cuda::kMayOverlap, {1}};
    if (shape.cluster > 1)
      attributes[config.attribute_count++] = {cuda::kClusterSize, {u32(shape.cluster), 1, 1}};
    void* const kBufferPointer = reinterpret_cast<void*>(1);
    void* const kBufferSize = reinterpret_cast<void*>(2);
    void* extra[] = {kBufferPointer, const_cast<void*>(parameters), kBufferSize, &bytes, nullptr};
    void** const list = shape.over_aligned ? &extra[1] : nullptr;
    return cuda::check(cuda::api.cuLaunchKernelEx(&config, kernel.functions[device_], list,
                                                  list || !bytes ? nullptr : extra),
                       kernel.name);
  }

 private:
  int load(Kernel& kernel) {
    const Loading loading;
    const cuda::OutsideCapture outside_capture;
    if (!cuda::module)
      ITFS_CUDA(cuLibraryLoadData, &cuda::module, kBinary, nullptr, nullptr, 0, nullptr, nullptr, 0);
    void *function, *in_context;
    ITFS_TRY(cuda::check(cuda::api.cuLibraryGetKernel(&function, cuda::module, kernel.name), kernel.name));
    // This loads the code now, rather than during a launch that is being captured.
    ITFS_TRY(cuda::check(cuda::api.cuKernelGetFunction(&in_context, function), kernel.name));
    if (kernel.shares_sm)
      ITFS_CUDA(cuKernelSetAttribute, cuda::kSharedPercent, 100, function, cuda::devices[device_].handle);
    store_release(kernel.functions[device_], function);
    return 0;
  }

  int load_shared_limit(const Kernel& kernel) const {
    return __atomic_load_n(&kernel.shared_limits[device_], __ATOMIC_ACQUIRE);
  }

  // The limit never falls, so another thread's launch can't be caught short.
  int raise_shared_limit(Kernel& kernel, int bytes) {
    const Loading loading;
    if (bytes <= kernel.shared_limits[device_]) return 0;
    ITFS_CUDA(cuKernelSetAttribute, cuda::kMaxDynamicSharedBytes, bytes, kernel.functions[device_],
              cuda::devices[device_].handle);
    __atomic_store_n(&kernel.shared_limits[device_], bytes, __ATOMIC_RELEASE);
    return 0;
  }

  int device_ = 0, processors_ = 0;
  void* stream_ = nullptr;
  void* previous_ = nullptr;
  bool switched_ = false;
};

}  // namespace itfs
