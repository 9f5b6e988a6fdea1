// Hopper's warpgroup multiply: 64 rows of one operand x kWidth rows of the other x 32 bytes of K.
#pragma once
#include "arch/hopper.h"

namespace itfs {

// An operand's place in shared memory, in units of 16 bytes.
ITFS_DEVICE u32 operand_address(const void* pointer) { return (shared_address(pointer) & 0x3ffff) >> 4; }

// Describes rows of 128 bytes, swizzled as TMA leaves them.
ITFS_DEVICE u64 describe_operand(u32 address) {
  constexpr u32 kEightRowsApart = 1024 / 16, kSwizzle128 = 1 << 30;
  u64 descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(address), "n"(kEightRowsApart | kSwizzle128));
  return descriptor;
}

ITFS_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
ITFS_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending> ITFS_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of the accumulators across a wait.
template <int kCount> ITFS_DEVICE void pin(float (&accums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(accums[i])::"memory");
}

ITFS_DEVICE void pin(float& accum) { asm volatile("" : "+f"(accum)::"memory"); }

template <int kCount> ITFS_DEVICE void pin(int (&accums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(accums[i])::"memory");
}

// The instruction names each of its accumulators, so macros spell out the operand lists.
#define ITFS_TEN(t) \
  "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define ITFS_NAMES_64 ITFS_TEN() ITFS_TEN(1) ITFS_TEN(2) "%30, %31}, %32, %33, p"
#define ITFS_NAMES_128 \
  ITFS_TEN() ITFS_TEN(1) ITFS_TEN(2) ITFS_TEN(3) ITFS_TEN(4) ITFS_TEN(5) "%60, %61, %62, %63}, %64, %65, p"
#define ITFS_NAMES_192 \
  ITFS_TEN()           \
  ITFS_TEN(1)          \
  ITFS_TEN(2)          \
  ITFS_TEN(3)          \
  ITFS_TEN(4) ITFS_TEN(5) ITFS_TEN(6) ITFS_TEN(7) ITFS_TEN(8) "%90, %91, %92, %93, %94, %95}, %96, %97, p"
#define ITFS_FOUR(c, i) c(accums[i]), c(accums[i + 1]), c(accums[i + 2]), c(accums[i + 3])
#define ITFS_SIXTEEN(c, i) ITFS_FOUR(c, i), ITFS_FOUR(c, i + 4), ITFS_FOUR(c, i + 8), ITFS_FOUR(c, i + 12)
#define ITFS_ACCUMS_64(c) ITFS_SIXTEEN(c, 0), ITFS_SIXTEEN(c, 16)
#define ITFS_ACCUMS_128(c) ITFS_ACCUMS_64(c), ITFS_SIXTEEN(c, 32), ITFS_SIXTEEN(c, 48)
#define ITFS_ACCUMS_192(c) ITFS_ACCUMS_128(c), ITFS_SIXTEEN(c, 64), ITFS_SIXTEEN(c, 80)

#define ITFS_WGMMA(width, add_operand, types, options, constraint)                                        \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " add_operand                                               \
               ", 0; wgmma.mma_async.sync.aligned.m64n" #width types " {" ITFS_NAMES_##width options ";}" \
               : ITFS_ACCUMS_##width(constraint)                                                          \
               : "l"(x), "l"(w), "r"(int(add)))

#define ITFS_WGMMA_OF_WIDTH(width, add_operand)                                \
  if constexpr (kWidth == width && kDtype == kBf16)                            \
    ITFS_WGMMA(width, add_operand, "k16.f32.bf16.bf16", ", 1, 1, 0, 0", "+f"); \
  if constexpr (kWidth == width && kDtype == kFp16)                            \
    ITFS_WGMMA(width, add_operand, "k16.f32.f16.f16", ", 1, 1, 0, 0", "+f");   \
  if constexpr (kWidth == width && kDtype == kFp8)                             \
    ITFS_WGMMA(width, add_operand, "k32.f32.e4m3.e4m3", ", 1, 1", "+f");       \
  if constexpr (kWidth == width && kDtype == kInt8) ITFS_WGMMA(width, add_operand, "k32.s32.s8.s8", "", "+r")

// A lane's accumulator 4j + i is row lane / 4 + 8 * (i / 2) of its warp's 16, column 8j + 2 * (lane % 4) + i
// % 2.
template <Dtype kDtype, int kWidth, class Accum>
ITFS_DEVICE void wgmma(Accum (&accums)[kWidth / 2], u64 x, u64 w, bool add) {
  ITFS_WGMMA_OF_WIDTH(64, "%34");
  ITFS_WGMMA_OF_WIDTH(128, "%66");
  ITFS_WGMMA_OF_WIDTH(192, "%98");
}

// ---- With the 64 rows in registers

#define ITFS_MORE(a, b, c, d, e, f, g, h) \
  ", %" #a ", %" #b ", %" #c ", %" #d ", %" #e ", %" #f ", %" #g ", %" #h
#define ITFS_LIST_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define ITFS_LIST_32 ITFS_LIST_16 ITFS_MORE(8, 9, 10, 11, 12, 13, 14, 15)
#define ITFS_LIST_48 ITFS_LIST_32 ITFS_MORE(16, 17, 18, 19, 20, 21, 22, 23)
#define ITFS_LIST_64 ITFS_LIST_48 ITFS_MORE(24, 25, 26, 27, 28, 29, 30, 31)
#define ITFS_LIST_80 ITFS_LIST_64 ITFS_MORE(32, 33, 34, 35, 36, 37, 38, 39)
#define ITFS_LIST_96 ITFS_LIST_80 ITFS_MORE(40, 41, 42, 43, 44, 45, 46, 47)
#define ITFS_LIST_112 ITFS_LIST_96 ITFS_MORE(48, 49, 50, 51, 52, 53, 54, 55)
#define ITFS_LIST_128 ITFS_LIST_112 ITFS_MORE(56, 57, 58, 59, 60, 61, 62, 63)
#define ITFS_LIST_144 ITFS_LIST_128 ITFS_MORE(64, 65, 66, 67, 68, 69, 70, 71)
#define ITFS_SUMS_16 ITFS_FOUR("+f", 0), ITFS_FOUR("+f", 4)
#define ITFS_SUMS_32 ITFS_SUMS_16, ITFS_FOUR("+f", 8), ITFS_FOUR("+f", 12)
#define ITFS_SUMS_48 ITFS_SUMS_32, ITFS_FOUR("+f", 16), ITFS_FOUR("+f", 20)
#define ITFS_SUMS_64 ITFS_SUMS_48, ITFS_FOUR("+f", 24), ITFS_FOUR("+f", 28)
#define ITFS_SUMS_80 ITFS_SUMS_64, ITFS_FOUR("+f", 32), ITFS_FOUR("+f", 36)
#define ITFS_SUMS_96 ITFS_SUMS_80, ITFS_FOUR("+f", 40), ITFS_FOUR("+f", 44)
#define ITFS_SUMS_112 ITFS_SUMS_96, ITFS_FOUR("+f", 48), ITFS_FOUR("+f", 52)
#define ITFS_SUMS_128 ITFS_SUMS_112, ITFS_FOUR("+f", 56), ITFS_FOUR("+f", 60)
#define ITFS_SUMS_144 ITFS_SUMS_128, ITFS_FOUR("+f", 64), ITFS_FOUR("+f", 68)

#define ITFS_WGMMA_FROM(width, types, options, operands, add_operand)                       \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " add_operand                                 \
               ", 0; wgmma.mma_async.sync.aligned.m64n" #width types " {" ITFS_LIST_##width \
               "}, " operands ", p, 1, 1" options ";}"                                      \
               : ITFS_SUMS_##width                                                          \
               : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "l"(columns), "r"(int(add)))

#define ITFS_WGMMA_FROM_OF_WIDTH(width, ...)                         \
  if constexpr (kWidth == width && kDtype == kBf16)                  \
    ITFS_WGMMA_FROM(width, "k16.f32.bf16.bf16", ", 0", __VA_ARGS__); \
  if constexpr (kWidth == width && kDtype == kFp16)                  \
    ITFS_WGMMA_FROM(width, "k16.f32.f16.f16", ", 0", __VA_ARGS__);   \
  if constexpr (kWidth == width && kDtype == kFp8)                   \
  ITFS_WGMMA_FROM(width, "k32.f32.e5m2.e4m3", "", __VA_ARGS__)

// Uses the first kWidth / 2 accumulators. A lane's word i is of row lane / 4 + 8 * (i % 2) of its warp's 16,
// and holds the bytes of K from 16 * (i / 2) + 4 * (lane % 4). It must not change until the wait. Beside FP8
// columns, the rows are e5m2.
template <Dtype kDtype, int kWidth>
ITFS_DEVICE void wgmma_from_registers(float* accums, const u32* rows, u64 columns, bool add) {
  static_assert(kWidth % 16 == 0 && kWidth <= 144);
  ITFS_WGMMA_FROM_OF_WIDTH(16, "{%8, %9, %10, %11}, %12", "%13");
  ITFS_WGMMA_FROM_OF_WIDTH(32, "{%16, %17, %18, %19}, %20", "%21");
  ITFS_WGMMA_FROM_OF_WIDTH(48, "{%24, %25, %26, %27}, %28", "%29");
  ITFS_WGMMA_FROM_OF_WIDTH(64, "{%32, %33, %34, %35}, %36", "%37");
  ITFS_WGMMA_FROM_OF_WIDTH(80, "{%40, %41, %42, %43}, %44", "%45");
  ITFS_WGMMA_FROM_OF_WIDTH(96, "{%48, %49, %50, %51}, %52", "%53");
  ITFS_WGMMA_FROM_OF_WIDTH(112, "{%56, %57, %58, %59}, %60", "%61");
  ITFS_WGMMA_FROM_OF_WIDTH(128, "{%64, %65, %66, %67}, %68", "%69");
  ITFS_WGMMA_FROM_OF_WIDTH(144, "{%72, %73, %74, %75}, %76", "%77");
}

}  // namespace itfs
