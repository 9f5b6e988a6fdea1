// Compiles only if driver/hip.h declares what HIP's own header does.
#include <hip/hip_runtime_api.h>

#include <type_traits>

#include "itfs.h"

static const unsigned char kBinary[1] = {};

#include "driver/hip.h"

// A type of HIP's as we spell it: an enum is int, and a pointer to a struct is void*.
template <class T> struct Plain {
  using Type = std::conditional_t<std::is_enum_v<T>, int, T>;
};
template <class T> struct Plain<T*> {
  using Type = std::conditional_t<std::is_class_v<T>, void*, typename Plain<T>::Type*>;
};

template <class Result, class... Arguments>
auto plain(Result (*)(Arguments...)) -> typename Plain<Result>::Type (*)(typename Plain<Arguments>::Type...);

#define SAME_SIGNATURE(name, ...) \
  static_assert(std::is_same_v<decltype(plain(&::name)), decltype(itfs::hip::api.name)>, #name);
ITFS_HIP_FUNCTIONS(SAME_SIGNATURE)

static_assert(hipSuccess == 0);
static_assert(itfs::hip::kProcessorCount == hipDeviceAttributeMultiprocessorCount);
static_assert(itfs::hip::kRelaxedCapture == hipStreamCaptureModeRelaxed);

// The keys are casts to pointers, which static_assert can't compare; the optimiser can.
__attribute__((error("a key of the launch protocol differs"))) void keys_differ();

void check_keys() {
  const auto is = [](void* key, itfs::u64 ours) { return key == reinterpret_cast<void*>(ours); };
  if (!is(HIP_LAUNCH_PARAM_BUFFER_POINTER, itfs::hip::kBufferPointer)) keys_differ();
  if (!is(HIP_LAUNCH_PARAM_BUFFER_SIZE, itfs::hip::kBufferSize)) keys_differ();
  if (!is(HIP_LAUNCH_PARAM_END, itfs::hip::kEnd)) keys_differ();
}
