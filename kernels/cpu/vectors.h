// The inner loops, built for each instruction set and chosen at run time, so that a library built on one
// machine runs on another.
#pragma once
#include "formats/format.h"
#include "scalars.h"
#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace itfs::cpu {

constexpr int kDepth = 1024;       // columns of both operands that are held as floats at once
constexpr int kPanelRows = 4;      // weight rows that are held at once
constexpr int kRegisterRows = 3;   // activation rows that meet them in one pass
constexpr int kTileRows = 48;      // activation rows of one task
constexpr int kTileColumns = 128;  // weight rows of one task, at most

// Rows are one cache line longer than they need be, which spreads them over the cache's sets.
using Strip = float[kDepth + 16];
using Sums = float[kTileColumns];
typedef float PanelTotals __attribute__((vector_size(kPanelRows * sizeof(float))));

// Where a panel's products go: those of its row w are added to sums[r][first + w * spacing].
struct Target {
  Sums* sums;
  int first, spacing;
};

// A panel of weights that is still as the caller has it.
struct StoredPanel {
  const char* rows[kPanelRows];
  float scales[kPanelRows];
};

// Likewise, with a scale for every 1 << shift columns.
struct GroupedPanel {
  static constexpr int kMostGroups = kDepth / 16;
  const char* rows[kPanelRows];
  int shift;
  float scales[kPanelRows][kMostGroups], zero_points[kPanelRows][kMostGroups];
};

// An 8-bit format as a set of floats.
struct Grid {
  float largest, smallest_step, relative_step;
};

// Every count is a multiple of 8.
struct Loops {
  void (*decode)(float* to, const void* array, int dtype, int64_t index, int count, float scale);
  void (*multiply)(float* values, const float* by, int count);
  void (*add_scaled)(float* values, const float* terms, float scale, int count);
  void (*quantise)(float* values, int count, float scale, Grid grid);
  void (*activate)(float* values, int count, int activation);
  void (*gate)(float* values, const float* ups, int count, Activation activation, const GateNumbers& numbers);
  void (*widen_groups)(Strip* to, const GroupedPanel* panel, int depth);
  void (*accumulate)(Target to, const Strip* rows, int row_count, const Strip* panel, int depth);
  void (*stream)(Target to, const Strip* rows, int row_count, StoredPanel panel, int depth);
  void (*stream_groups)(Target to, const Strip* rows, int row_count, const GroupedPanel* panel, int depth);
};

namespace portable {
#define ITFS_VECTOR_CODE static inline
constexpr int kLanes = 4;
typedef float Floats __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(16)));
typedef int16_t Shorts __attribute__((vector_size(8)));
typedef int8_t Bytes __attribute__((vector_size(4)));

ITFS_VECTOR_CODE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
ITFS_VECTOR_CODE Ints widen(Shorts values) { return __builtin_convertvector(values, Ints); }
ITFS_VECTOR_CODE Shorts load_bytes(const void* from) {
  return __builtin_convertvector(read<Bytes>(from), Shorts);
}
ITFS_VECTOR_CODE Floats from_fp16(Shorts halves) {
  const Ints bits = widen(halves), magnitude = bits & 0x7fff;
  const Ints normal = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7c00) & 112 << 23);
  const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  return Floats((magnitude < 0x400 ? subnormal : normal) | (bits & INT32_MIN));
}
// Of the codes' low three bits: 0 and 0.5, then a float's exponent and first bit, counted from 1.
ITFS_VECTOR_CODE Floats e2m1_magnitudes(Ints codes) {
  const Ints size = codes & 7;
  return Floats(size < 2 ? -size & 126 << 23 : (size << 22) + (126 << 23));
}
ITFS_VECTOR_CODE PanelTotals totals_of(const Floats (&v)[kPanelRows]) {
  PanelTotals totals;
  for (int i = 0; i < kPanelRows; ++i) totals[i] = (v[i][0] + v[i][1]) + (v[i][2] + v[i][3]);
  return totals;
}
#include "loops.h"
#undef ITFS_VECTOR_CODE
}  // namespace portable

#if defined(__x86_64__) && !defined(ITFS_CPU_PORTABLE)
namespace avx2 {
#define ITFS_VECTOR_CODE static inline __attribute__((target("avx2,fma,f16c")))
constexpr int kLanes = 8;
typedef float Floats __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));
typedef int16_t Shorts __attribute__((vector_size(16)));

// Spelt out: a compiler that fused some loops and not others would make a row's bits depend on the batch.
ITFS_VECTOR_CODE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
ITFS_VECTOR_CODE Ints widen(Shorts values) { return Ints(_mm256_cvtepi16_epi32(__m128i(values))); }
ITFS_VECTOR_CODE Shorts load_bytes(const void* from) {
  return Shorts(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<int64_t>(from))));
}
ITFS_VECTOR_CODE Floats from_fp16(Shorts halves) { return _mm256_cvtph_ps(__m128i(halves)); }
ITFS_VECTOR_CODE Floats e2m1_magnitudes(Ints codes) {
  return _mm256_permutevar8x32_ps(Floats{0, 0.5f, 1, 1.5f, 2, 3, 4, 6}, __m256i(codes));
}
ITFS_VECTOR_CODE PanelTotals totals_of(const Floats (&v)[kPanelRows]) {
  const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}
#include "loops.h"
#undef ITFS_VECTOR_CODE

__attribute__((target("xsave"))) static bool is_supported() {
  constexpr unsigned kNeeded = bit_OSXSAVE | bit_FMA | bit_F16C, kSavesWideRegisters = 6;
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || (c & kNeeded) != kNeeded) return false;
  if ((_xgetbv(0) & kSavesWideRegisters) != kSavesWideRegisters) return false;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_AVX2);
}
}  // namespace avx2

inline const Loops& best_loops() {
  static const Loops* remembered;  // cpuid is slow in a virtual machine
  const Loops* best = __atomic_load_n(&remembered, __ATOMIC_RELAXED);
  if (!best) {
    best = avx2::is_supported() ? &avx2::kLoops : &portable::kLoops;
    __atomic_store_n(&remembered, best, __ATOMIC_RELAXED);
  }
  return *best;
}
#else
inline const Loops& best_loops() { return portable::kLoops; }
#endif

}  // namespace itfs::cpu
