// How one head's keys and values lie in a block of sixteen positions, and how they get there.
//
// In a page of keys a lane is a position, so scores need no horizontal sum. In a page of values a
// lane is a dimension. Positions never share a byte: threads store them at the same time.
//
// Compressed pages end with an f16 scale for each position, and their head size is a multiple of
// 32. What they hold has been rotated, so its coordinates are close to Gaussian.
//
// A format's key(page, first, index) is dimension first + index, where 8 divides `first`.
#pragma once

#include "kernels/layouts.h"
#include "kernels/math.h"

namespace firstword::FW_ISA {

constexpr float kLargestHalf = 65504;

FW_INLINE int vectors_in(int count) { return (count + kLanes - 1) / kLanes; }

FW_INLINE uint8_t* key_page(const Pages& pages, int block, int head) {
  return pages.data + block * pages.block_stride + head * pages.head_bytes;
}

FW_INLINE bool values_are_keys(const Pages& pages) { return pages.head_bytes == pages.key_bytes; }

FW_INLINE const int32_t* table_of(const Pages& pages, const Step& step, int row) {
  return step.tables[pages.cache_group][row];
}

template <class T>
FW_INLINE T read(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Keys are [dimension][position]; values are [position][dimension, padded to whole vectors].
template <class Item>
struct PlainPages {
  using Code = Item;
  static constexpr int kBits = 8 * sizeof(Code);
  static constexpr bool kScaled = kBits == 8;

  FW_INLINE static F32 decode(const uint8_t* from) {
    return kScaled ? to_float(load_i8(from)) : load_f16(from);
  }
  FW_INLINE static F32 key(const uint8_t* page, int first, int index) {
    return decode(page + (size_t(first) + index) * kLanes * sizeof(Code));
  }
  FW_INLINE static F32 value(const uint8_t* position, size_t vector) {
    return decode(position + vector * kLanes * sizeof(Code));
  }
  static void put_key(uint8_t* page, int slot, const Code* codes, int dim) {
    for (int d = 0; d < dim; ++d) reinterpret_cast<Code*>(page)[d * kLanes + slot] = codes[d];
  }
  static void put_value(uint8_t* position, const Code* codes, int dim) {
    // Copies of a fixed size are inlined, and a call would cost more than a small head's copy.
    for (int d = 0; d < dim; d += kLanes) {
      std::memcpy(position + d * sizeof(Code), codes + d, kLanes * sizeof(Code));
    }
  }
};

struct HalfPages : PlainPages<uint16_t> {
  static float encode(const float* x, int dim, Code* codes) {
    for_lanes(dim, [&](int i, int count) FW_LAMBDA {
      store_f16(codes + i, clamp(load(x + i, count), -kLargestHalf, kLargestHalf));
    });
    return 1;
  }
};

struct BytePages : PlainPages<int8_t> {
  static float encode(const float* x, int dim, Code* codes) {
    I32 largest{};
    for (int i = 0; i < dim; i += kLanes) largest = max(largest, as<I32>(abs(load(x + i))));
    uint16_t stored[kLanes];
    store_f16(stored, splat(__builtin_bit_cast(float, max_of(largest)) * (1.0f / 127)));
    const F32 scale = load_f16(stored);
    for (int i = 0; i < dim; i += kLanes) {
      // max turns the NaN of 0 / 0 into a code.
      store_i8(codes + i, round_to_int(max(clamp(load(x + i) / scale, -127, 127), splat(-127.0f))));
    }
    return max_of(scale);
  }
};

// TurboQuant (Zandieh et al., 2025): each coordinate becomes the nearest of the Lloyd-Max levels
// for a Gaussian. A code is a sign bit over a magnitude.
template <int kCodeBits>
struct TurboPages {
  using Code = int8_t;
  static constexpr bool kScaled = true;
  static constexpr int kBits = kCodeBits, kMagnitudes = 1 << (kBits - 1);

  static constexpr float kLevels4[16] = {0.1284f,  0.3880f,  0.6568f,  0.9423f,  1.2562f,  1.6180f,
                                         2.0690f,  2.7326f,  -0.1284f, -0.3880f, -0.6568f, -0.9423f,
                                         -1.2562f, -1.6180f, -2.0690f, -2.7326f};
  static constexpr float kLevels3[16] = {0.2451f,  0.7560f,  1.3439f,  2.1519f, -0.2451f, -0.7560f,
                                         -1.3439f, -2.1519f, 0.2451f,  0.7560f, 1.3439f,  2.1519f,
                                         -0.2451f, -0.7560f, -1.3439f, -2.1519f};
  static constexpr const float (&kLevels)[16] = kBits == 4 ? kLevels4 : kLevels3;

  FW_INLINE static F32 level(const U32& codes) { return lookup<kBits>(kLevels, codes); }

  // The scale keeps the vector's norm.
  static float encode(const float* x, int dim, Code* codes) {
    F32 squares = splat(0.0f), level_squares = squares;
    for (int i = 0; i < dim; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
    const float energy = sum_of(squares), size = __builtin_sqrtf(energy / static_cast<float>(dim));
    for (int i = 0; i < dim; i += kLanes) {
      const F32 value = load(x + i), zero = splat(0.0f);
      F32 code = where_greater(zero, value, splat(float{kMagnitudes}), zero);
      FW_UNROLL for (int m = 1; m < kMagnitudes; ++m) {
        const F32 edge = splat((kLevels[m - 1] + kLevels[m]) / 2 * size);
        code = where_greater(abs(value), edge, code + 1.0f, code);
      }
      const F32 chosen = level(as<U32>(round_to_int(code)));
      level_squares = fma(chosen, chosen, level_squares);
      store_i8(codes + i, round_to_int(code));
    }
    return __builtin_sqrtf(energy / sum_of(level_squares));
  }

  // Bits [shift, shift + width) of some codes, side by side in a word.
  FW_INLINE static uint32_t gather(const Code* codes, int count, int shift, int width) {
    uint32_t word = 0;
    for (int i = 0; i < count; ++i) word |= (codes[i] >> shift & ((1u << width) - 1)) << i * width;
    return word;
  }
};

// Keys are [8 dimensions][position] words of nibbles. A value has 16 bytes for 32 dimensions: the
// first sixteen in the low nibbles.
struct Turbo4Pages : TurboPages<4> {
  FW_INLINE static F32 key(const uint8_t* page, int first, int index) {
    return level(load_bits<U32>(page + first * 8) >> 4 * index);
  }
  FW_INLINE static F32 value(const uint8_t* position, size_t vector) {
    return level(as<U32>(load_i8(position + vector / 2 * kLanes)) >> int(vector % 2 * 4));
  }
  static void put_key(uint8_t* page, int slot, const Code* codes, int dim) {
    for (int d = 0; d < dim; d += 8) {
      reinterpret_cast<uint32_t*>(page)[d / 8 * kLanes + slot] = gather(codes + d, 8, 0, 4);
    }
  }
  static void put_value(uint8_t* position, const Code* codes, int dim) {
    for (int d = 0; d < dim; d += 2 * kLanes) {
      for (int i = 0; i < kLanes; ++i) {
        position[d / 2 + i] = static_cast<uint8_t>(codes[d + i] | codes[d + kLanes + i] << 4);
      }
    }
  }
};

// Sixteen dimensions take 32 bits of magnitudes and 16 of signs. Keys have them as [position] u32
// and [position] u16; a value has them side by side.
struct Turbo3Pages : TurboPages<3> {
  FW_INLINE static F32 key(const uint8_t* page, int first, int index) {
    const uint8_t* run = page + first / kLanes * 96;
    const U32 magnitudes = load_bits<U32>(run) >> first % kLanes * 2 >> 2 * index;
    const U32 signs = as<U32>(load_bf16(run + 64)) >> first % kLanes >> (14 + index);
    return level((magnitudes & 3u) | (signs & 4u));
  }
  FW_INLINE static F32 value(const uint8_t* position, size_t vector) {
    const U32 lanes = as<U32>(round_to_int(lane_numbers()));
    const U32 magnitudes = splat(read<uint32_t>(position + vector * 6)) >> (lanes + lanes);
    const U32 signs = splat(uint32_t{read<uint16_t>(position + vector * 6 + 4)} << 2) >> lanes;
    return level((magnitudes & 3u) | (signs & 4u));
  }
  static void put_run(uint8_t* magnitudes_at, uint8_t* signs_at, const Code* codes) {
    const uint32_t magnitudes = gather(codes, kLanes, 0, 2), signs = gather(codes, kLanes, 2, 1);
    std::memcpy(magnitudes_at, &magnitudes, 4);
    std::memcpy(signs_at, &signs, 2);
  }
  static void put_key(uint8_t* page, int slot, const Code* codes, int dim) {
    for (int d = 0; d < dim; d += kLanes, page += 96) {
      put_run(page + slot * 4, page + 64 + slot * 2, codes + d);
    }
  }
  static void put_value(uint8_t* position, const Code* codes, int dim) {
    for (int d = 0; d < dim; d += kLanes, position += 6) put_run(position, position + 4, codes + d);
  }
};

template <class Body>
FW_INLINE auto with_format(KVFormat format, Body body) {
  switch (format) {
    case KVFormat::f16: return body.template operator()<HalfPages>();
    case KVFormat::q8: return body.template operator()<BytePages>();
    case KVFormat::turbo4: return body.template operator()<Turbo4Pages>();
    case KVFormat::turbo3: return body.template operator()<Turbo3Pages>();
  }
  __builtin_unreachable();
}

// Of one position.
template <class Format>
FW_INLINE size_t value_bytes(int dim) {
  return static_cast<size_t>(vectors_in(dim)) * 2 * Format::kBits;
}

template <class Format>
FW_INLINE size_t scales_at(int dim) {
  return kLanes * value_bytes<Format>(dim);
}

inline size_t page_bytes(KVFormat format, int dim) {
  return with_format(format, [&]<class Format>() {
    return scales_at<Format>(dim) + (Format::kScaled ? kLanes * sizeof(uint16_t) : 0);
  });
}

template <class Format, bool kIsKey>
void put(const float* x, int dim, uint8_t* page, int slot) {
  typename Format::Code codes[kMaxHeadDim];
  const float scale = Format::encode(x, dim, codes);
  if constexpr (kIsKey) {
    Format::put_key(page, slot, codes, dim);
  } else {
    Format::put_value(page + slot * value_bytes<Format>(dim), codes, dim);
  }
  if constexpr (Format::kScaled) {
    uint16_t stored[kLanes];
    store_f16(stored, clamp(splat(scale), 0, kLargestHalf));
    std::memcpy(page + scales_at<Format>(dim) + slot * 2, stored, 2);
  }
}

inline void store_kv(const StoreKV& op, const Step& step, int head, Range rows) {
  const int dim = op.pages.head_dim;
  const auto put_key = with_format(op.pages.key_format, []<class F>() { return &put<F, true>; });
  const auto put_value =
      with_format(op.pages.value_format, []<class F>() { return &put<F, false>; });
  for (int row = rows.begin; row < rows.end; ++row) {
    const int position = step.positions[row], slot = position % kLanes;
    uint8_t* page = key_page(op.pages, table_of(op.pages, step, row)[position / kLanes], head);
    put_key(row_of(op.keys, row) + head * dim, dim, page, slot);
    if (values_are_keys(op.pages)) continue;
    put_value(row_of(op.values, row) + head * dim, dim, page + op.pages.key_bytes, slot);
  }
}

}  // namespace firstword::FW_ISA
