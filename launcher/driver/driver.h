// What the CUDA and HIP driver layers share. Each defines `class Gpu` with:
//   int open(int device, void* stream);   the device is current until the Gpu goes out of scope
//   int processors() const;
//   int shared_bytes() const;             the most that a block may have
//   int launch(Kernel&, const Shape&, const void* parameters, u64 bytes);
#pragma once
#include <dlfcn.h>
#include <pthread.h>

#include "arch/target.h"
#include "core/status.h"

#define ITFS_GPU

namespace itfs {

constexpr int kMaxDevices = 64;

// A kernel of the embedded binary, found on first use.
struct Kernel {
  const char* name;
  bool shares_sm = false;  // with a kernel that needs all the shared memory that this one leaves
  void* functions[kMaxDevices] = {};
  int shared_limits[kMaxDevices] = {};  // dynamic shared memory that it has been allowed so far
};

struct Shape {
  u32 grid[3], block[3];
  int shared_bytes = 0;
  int cluster = 1;
  bool overlaps = false;  // the kernel calls wait_for_previous_kernel(), so it may start early
  bool over_aligned =
      false;  // its one parameter is aligned past 16 bytes, so only the driver knows its offset
};

inline Shape overlapping(u32 grid_x, u32 grid_y, u32 threads) {
  return {{grid_x, grid_y, 1}, {threads, 1, 1}, 0, 1, true};
}

// Held while the driver, a module or a kernel is loaded.
class Loading {
 public:
  Loading() { pthread_mutex_lock(&mutex_); }
  ~Loading() { pthread_mutex_unlock(&mutex_); }

 private:
  static inline pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
};

template <class T> T* load_acquire(T* const& pointer) { return __atomic_load_n(&pointer, __ATOMIC_ACQUIRE); }
template <class T> void store_release(T*& pointer, T* value) {
  __atomic_store_n(&pointer, value, __ATOMIC_RELEASE);
}

static char driver_path[4096];

template <class Function> int find_symbol(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function ? 0 : fail(ITFS_STATUS_DRIVER_ERROR, "the GPU driver is too old: it has no %s", name);
}

}  // namespace itfs

extern "C" void itfs_use_driver(const char* path) {
  snprintf(itfs::driver_path, sizeof itfs::driver_path, "%s", path ? path : "");
}
