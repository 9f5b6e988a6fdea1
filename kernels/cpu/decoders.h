// Stored numbers as floats. loops.h includes this file once for each instruction set.

// FP8's bits fit into an fp16, subnormals too; only the exponent's bias and the NaN differ.
ITFS_VECTOR_CODE Floats from_fp8(Shorts bytes, Shorts is_nan) {
  return from_fp16((bytes * 128 & ~0x4000) | is_nan);
}

// The nibbles at `from`, the low one of each byte first, each in the top bits of its lane.
ITFS_VECTOR_CODE Words nibbles_on_top(const char* from) {
  uint32_t word = 0;
  __builtin_memcpy(&word, from, kLanes / 2);
  constexpr uint32_t kToTop[] = {28, 24, 20, 16, 12, 8, 4, 0};
  return (Words{} + word) << Words(load(kToTop));
}

ITFS_VECTOR_CODE Floats from_e2m1(Words nibbles) {
  return Floats(Words(e2m1_magnitudes(Ints(nibbles >> 28))) | (nibbles & 0x80000000));
}

// A byte is a float's exponent, but 0 is the subnormal 2^-127 and 255 is NaN. Both need the next bit set.
ITFS_VECTOR_CODE Floats from_e8m0(Ints bytes) {
  return Floats(bytes << 23 | (((bytes == 0) | (bytes == 255)) & 1 << 22));
}

template <int kDtype> ITFS_VECTOR_CODE Floats decode_lanes(const char* from) {
  if constexpr (kDtype == kFp32) {
    return load(from);
  } else if constexpr (kDtype == kBf16) {
    return Floats(Words(widen(read<Shorts>(from))) << 16);
  } else if constexpr (kDtype == kFp16) {
    return from_fp16(read<Shorts>(from));
  } else if constexpr (kDtype == kInt4) {
    return to_floats(Ints(nibbles_on_top(from)) >> 28);
  } else if constexpr (kDtype == kUint4) {
    return to_floats(Ints(nibbles_on_top(from) >> 28));
  } else if constexpr (kDtype == kMxfp4 || kDtype == kNvfp4) {
    return from_e2m1(nibbles_on_top(from));
  } else if constexpr (kDtype == kFp8 || kDtype == kMxfp8) {
    const Shorts bytes = load_bytes(from);
    return from_fp8(bytes, (bytes & 0x7f) == 0x7f) * 256;
  } else if constexpr (kDtype == kFp8fnuz) {
    const Shorts bytes = load_bytes(from);
    return from_fp8(bytes, bytes == -0x80) * 128;
  } else if constexpr (kDtype == kE8m0) {
    return from_e8m0(widen(load_bytes(from)) & 0xff);
  } else {
    static_assert(kDtype == kInt8, "each dtype needs its decoder here");
    return to_floats(widen(load_bytes(from)));
  }
}

template <int kDtype>
ITFS_VECTOR_CODE void decode_as(float* to, const void* array, int64_t index, int count, float scale) {
  const int bits = bits_per_element(kDtype);
  const char* from = static_cast<const char*>(array) + index * bits / 8;
#pragma GCC unroll 2
  for (int i = 0; i < count; i += kLanes, from += kLanes * bits / 8)
    store(to + i, decode_lanes<kDtype>(from) * scale);
}

ITFS_VECTOR_CODE void decode(float* to, const void* array, int dtype, int64_t index, int count, float scale) {
  switch (dtype) {
    case ITFS_DTYPE_BF16:
      return decode_as<ITFS_DTYPE_BF16>(to, array, index, count, scale);
    case ITFS_DTYPE_FP16:
      return decode_as<ITFS_DTYPE_FP16>(to, array, index, count, scale);
    case ITFS_DTYPE_FP8:
      return decode_as<ITFS_DTYPE_FP8>(to, array, index, count, scale);
    case ITFS_DTYPE_FP8FNUZ:
      return decode_as<ITFS_DTYPE_FP8FNUZ>(to, array, index, count, scale);
    case ITFS_DTYPE_INT8:
      return decode_as<ITFS_DTYPE_INT8>(to, array, index, count, scale);
    case ITFS_DTYPE_INT4:
      return decode_as<ITFS_DTYPE_INT4>(to, array, index, count, scale);
    case ITFS_DTYPE_E8M0:
      return decode_as<ITFS_DTYPE_E8M0>(to, array, index, count, scale);
    case ITFS_DTYPE_FP32:
      return decode_as<ITFS_DTYPE_FP32>(to, array, index, count, scale);
    default:
      __builtin_trap();  // other formats have scales by group, and go through a GroupedPanel
  }
}
