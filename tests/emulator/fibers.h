// Runs a GPU grid on one host thread: blocks one after another, each thread of a block as a fiber.
//
// The order is legal but unkind, so that a missing barrier changes the result: a warp runs until it
// must wait for the block, a lane until it must wait for its warp, and the direction keeps changing.
#pragma once

#include <link.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

// Saves the callee-saved registers on this stack, stores its top in *from, and resumes `to`.
extern "C" void itfs_switch_stack(void** from, void* to);

#if defined(__x86_64__)
asm(R"(.pushsection .text
itfs_switch_stack:
  .irp r, rbp, rbx, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbx, rbp
  pop %\r
  .endr
  ret
.popsection)");
#else
#error "The GPU emulator's context switch is written for x86-64."
#endif

namespace emulator {

constexpr int kLanes = ITFS_EMULATED_LANES;
constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 64 * 1024 + 192;  // not a power of two: the stacks would share cache sets
constexpr int kSavedRegisters = 6;

struct Index {
  unsigned x, y, z;
};

// Acts for a whole warp on the operands that its lanes brought.
using WarpOperation = void (*)(void* const* operands);

enum State { kReady, kAtWarpOperation, kAtBarrier, kExited };

struct Fiber {
  void* stack;
  State state;
  WarpOperation operation;
  void* operands;
};

inline Index thread_index, block_index, block_size, grid_size;
inline Fiber fibers[kMaxThreads];
inline void* scheduler_stack;
inline void (*kernel)(const void*);
inline const void* kernel_argument;
inline sigjmp_buf on_fault;
inline const char* fault;

// Abandons the launch; the driver reports the reason.
[[noreturn]] inline void fail(const char* reason) {
  fault = reason;
  siglongjmp(on_fault, 1);
}

inline void pause_as(State state) {
  Fiber& self = fibers[thread_index.x];
  self.state = state;
  itfs_switch_stack(&self.stack, scheduler_stack);
}

inline void barrier() { pause_as(kAtBarrier); }

inline void with_warp(WarpOperation operation, void* operands) {
  fibers[thread_index.x].operation = operation;
  fibers[thread_index.x].operands = operands;
  pause_as(kAtWarpOperation);
}

inline void fiber_main() {
  kernel(kernel_argument);
  pause_as(kExited);
}

inline void start_fiber(int thread) {
  static char* const stacks = static_cast<char*>(
      mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  // The frame that itfs_switch_stack pops, below a slot that leaves the stack aligned as after a call.
  void** frame = reinterpret_cast<void**>(stacks + (thread + 1) * kStackBytes) - 2;
  *frame = reinterpret_cast<void*>(fiber_main);
  fibers[thread] = {frame - kSavedRegisters, kReady, nullptr, nullptr};
}

// Runs a warp to the next barrier (true), or to its end (false).
inline bool run_warp(int warp, bool backwards) {
  Fiber* lanes = fibers + warp * kLanes;
  for (;;) {
    void* operands[kLanes] = {};
    WarpOperation operation = nullptr;
    bool at_barrier = false;
    int arrived = 0;
    for (int i = 0; i < kLanes; ++i) {
      const int lane = backwards ? kLanes - 1 - i : i;
      Fiber& fiber = lanes[lane];
      if (fiber.state == kExited) continue;
      thread_index.x = warp * kLanes + lane;
      itfs_switch_stack(&scheduler_stack, fiber.stack);
      at_barrier |= fiber.state == kAtBarrier;
      if (fiber.state != kAtWarpOperation) continue;
      if (operation && operation != fiber.operation) fail("a warp's lanes are in different warp operations");
      operation = fiber.operation;
      operands[lane] = fiber.operands;
      ++arrived;
    }
    if (!operation) return at_barrier;
    if (arrived < kLanes) fail("only some lanes of a warp are in a warp operation");
    operation(operands);
  }
}

inline void run_block(bool backwards) {
  const int warps = block_size.x / kLanes;
  for (unsigned thread = 0; thread < block_size.x; ++thread) start_fiber(thread);
  for (bool waiting = true; waiting; backwards = !backwards) {
    waiting = false;
    for (int i = 0; i < warps; ++i) waiting |= run_warp(backwards ? warps - 1 - i : i, backwards);
  }
}

// Shared variables are declared thread_local, which gathers all of them, and nothing else, in one segment.
struct Segment {
  void* start;
  size_t bytes;
};

inline Segment shared_memory() {
  static thread_local volatile char anchor;
  anchor = 0;  // the segment is allocated on first use
  Segment segment = {const_cast<char*>(&anchor), 0};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* data) {
        Segment& found = *static_cast<Segment*>(data);
        const size_t offset = static_cast<char*>(found.start) - static_cast<char*>(library->dlpi_tls_data);
        for (const auto* part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; ++part) {
          if (part->p_type != PT_TLS || offset >= part->p_memsz) continue;
          found = {library->dlpi_tls_data, part->p_memsz};
          return 1;
        }
        return 0;
      },
      &segment);
  return segment;
}

inline void run_grid() {
  const Segment shared = shared_memory();
  bool backwards = false;
  for (block_index.z = 0; block_index.z < grid_size.z; ++block_index.z)
    for (block_index.y = 0; block_index.y < grid_size.y; ++block_index.y)
      for (block_index.x = 0; block_index.x < grid_size.x; ++block_index.x) {
        memset(shared.start, 0xFF, shared.bytes);  // NaN in every float type, -1 in every integer
        run_block(backwards);
        backwards = !backwards;
      }
}

// Returns null, or why the kernel failed. A bad address or alignment is reported, not fatal.
inline const char* launch(void (*entry)(const void*), const void* argument, Index grid, unsigned threads) {
  if (threads % kLanes || threads > kMaxThreads) return "a block must be whole warps, at most 1024 threads";
  kernel = entry, kernel_argument = argument, grid_size = grid, block_size = {threads, 1, 1};
  constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
  struct sigaction ours = {}, theirs[4];
  ours.sa_handler = [](int signal) { fail(strsignal(signal)); };
  for (int i = 0; i < 4; ++i) sigaction(kSignals[i], &ours, &theirs[i]);
  fault = nullptr;
  if (!sigsetjmp(on_fault, 1)) run_grid();
  for (int i = 0; i < 4; ++i) sigaction(kSignals[i], &theirs[i], nullptr);
  if (!fault) return nullptr;
  static char message[256];
  snprintf(message, sizeof message, "%s, in block (%u, %u, %u), thread %u", fault, block_index.x,
           block_index.y, block_index.z, thread_index.x);
  return message;
}

}  // namespace emulator
