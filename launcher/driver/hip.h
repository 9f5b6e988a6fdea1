// The HIP runtime (ROCm 6 or 7), found at run time: linking it would tie a library to one version.
#pragma once
#include "driver/driver.h"

namespace itfs {

namespace hip {

constexpr int kProcessorCount = 63;  // an attribute of a device
constexpr int kRelaxedCapture = 2;
constexpr u64 kBufferPointer = 1, kBufferSize = 2, kEnd = 3;  // keys in a launch's `extra` list
constexpr const char* kSonames[] = {"libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"};

// Handles are declared as void*, and enums as int.
#define ITFS_HIP_FUNCTIONS(X)                              \
  X(hipGetErrorString, const char*, int)                   \
  X(hipGetDevice, int, int*)                               \
  X(hipSetDevice, int, int)                                \
  X(hipDeviceGetAttribute, int, int*, int, int)            \
  X(hipThreadExchangeStreamCaptureMode, int, int*)         \
  X(hipModuleLoadData, int, void**, const void*)           \
  X(hipModuleGetFunction, int, void**, void*, const char*) \
  X(hipModuleLaunchKernel, int, void*, u32, u32, u32, u32, u32, u32, u32, void*, void**, void**)

static struct {
  void* library;
#define ITFS_DECLARE(name, Result, ...) Result (*name)(__VA_ARGS__);
  ITFS_HIP_FUNCTIONS(ITFS_DECLARE)
} api;

struct Device {
  void* module;
  int processors;
};

static Device devices[kMaxDevices];

inline int check(int result, const char* what) {
  if (!result) return 0;
  return fail(ITFS_STATUS_DRIVER_ERROR, "%s: %s (HIP error %d)", what, api.hipGetErrorString(result), result);
}

#define ITFS_HIP(function, ...) \
  ITFS_TRY(::itfs::hip::check(::itfs::hip::api.function(__VA_ARGS__), #function))

// The caller's streams and memory belong to the runtime that it has loaded, so that one comes first.
inline void* open_runtime() {
  if (*driver_path) return dlopen(driver_path, RTLD_NOW);
  constexpr int kModes[] = {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW};
  for (const int mode : kModes) {
    for (const char* soname : kSonames) {
      if (void* library = dlopen(soname, mode)) return library;
    }
  }
  return nullptr;
}

inline int load_runtime() {
  const Loading loading;
  if (api.library) return 0;
  void* library = open_runtime();
  if (!library)
    return fail(ITFS_STATUS_DRIVER_ERROR, "the HIP runtime of ROCm 6 or 7 is not installed: %s", dlerror());
#define ITFS_FIND(name, ...) ITFS_TRY(find_symbol(library, #name, api.name));
  ITFS_HIP_FUNCTIONS(ITFS_FIND)
  store_release(api.library, library);
  return 0;
}

// Loading is no part of a graph, so a first call may do it during a capture.
class OutsideCapture {
 public:
  OutsideCapture() { api.hipThreadExchangeStreamCaptureMode(&mode_); }
  ~OutsideCapture() { api.hipThreadExchangeStreamCaptureMode(&mode_); }

 private:
  int mode_ = kRelaxedCapture;
};

}  // namespace hip

class Gpu {
 public:
  ~Gpu() {
    if (switched_) hip::api.hipSetDevice(previous_);
  }

  int open(int device, void* stream) {
    ITFS_REQUIRE(device >= 0 && device < kMaxDevices, "device must be 0 to %d, got %d", kMaxDevices - 1,
                 device);
    if (!load_acquire(hip::api.library)) ITFS_TRY(hip::load_runtime());
    device_ = device;
    stream_ = stream;
    ITFS_TRY(hip::check(hip::api.hipGetDevice(&previous_), "no AMD GPU can be used"));
    switched_ = previous_ != device;
    if (switched_) ITFS_HIP(hipSetDevice, device);

    int* known = &hip::devices[device].processors;
    processors_ = __atomic_load_n(known, __ATOMIC_RELAXED);
    if (processors_) return 0;
    ITFS_HIP(hipDeviceGetAttribute, &processors_, hip::kProcessorCount, device);
    __atomic_store_n(known, processors_, __ATOMIC_RELAXED);
    return 0;
  }

  int processors() const { return processors_; }
  // Every GPU of an architecture has the same LDS.
  int shared_bytes() const { return (kNativeFp8 == kFp8fnuz ? 64 : 160) * 1024; }

  int launch(Kernel& kernel, const Shape& shape, const void* parameters, u64 bytes) {
    if (!load_acquire(kernel.functions[device_])) ITFS_TRY(load(kernel));
    const auto key = [](u64 number) { return reinterpret_cast<void*>(number); };
    void* extra[] = {key(hip::kBufferPointer), const_cast<void*>(parameters), key(hip::kBufferSize), &bytes,
                     key(hip::kEnd)};
    const u32 *grid = shape.grid, *block = shape.block;
    return hip::check(hip::api.hipModuleLaunchKernel(kernel.functions[device_], grid[0], grid[1], grid[2],
                                                     block[0], block[1], block[2], shape.shared_bytes,
                                                     stream_, nullptr, bytes ? extra : nullptr),
                      kernel.name);
  }

 private:
  int load(Kernel& kernel) {
    const Loading loading;
    const hip::OutsideCapture outside_capture;
    void*& module = hip::devices[device_].module;
    if (!module) ITFS_HIP(hipModuleLoadData, &module, kBinary);
    void* function;
    ITFS_TRY(hip::check(hip::api.hipModuleGetFunction(&function, module, kernel.name), kernel.name));
    store_release(kernel.functions[device_], function);
    return 0;
  }

  int device_ = 0, previous_ = 0, processors_ = 0;
  void* stream_ = nullptr;
  bool switched_ = false;
};

}  // namespace itfs
