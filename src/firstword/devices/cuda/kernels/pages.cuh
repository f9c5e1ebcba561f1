// Reads and writes the CPU's KV pages, whose bytes csrc/kernels/pages.h describes.
#pragma once

#include "common.cuh"

namespace firstword::cuda {

constexpr float kLargestHalf = 65504;

FW_INLINE constexpr int bits_of(KVFormat format) {
  return format == KVFormat::f16      ? 16
         : format == KVFormat::q8     ? 8
         : format == KVFormat::turbo4 ? 4
                                      : 3;
}

// The size of a page's codes. A compressed page has a scale for each position after them.
FW_INLINE constexpr int code_bytes(KVFormat format, int dim) {
  return round_up(dim, kLanes) * 2 * bits_of(format);
}

FW_INLINE uint8_t* key_page(const Pages& pages, int block, int head) {
  return pages.data + block * pages.block_stride + head * pages.head_bytes;
}

FW_INLINE int first_seen(int window, int position) {
  return window ? max(0, position + 1 - window) : 0;
}

// The Lloyd-Max level of a turbo code's magnitude.
template <int kBits>
FW_INLINE constexpr float magnitude(uint32_t code) {
  if (kBits == 3) return code & 2 ? (code & 1 ? 2.1519f : 1.3439f) : code & 1 ? 0.7560f : 0.2451f;
  if (code & 4) return code & 2 ? (code & 1 ? 2.7326f : 2.0690f) : code & 1 ? 1.6180f : 1.2562f;
  return code & 2 ? (code & 1 ? 0.9423f : 0.6568f) : code & 1 ? 0.3880f : 0.1284f;
}

// A code is a sign bit over a magnitude. Any higher bits are ignored.
template <int kBits>
FW_INLINE float level(uint32_t code) {
  return as<float>(as<uint32_t>(magnitude<kBits>(code)) | code >> (kBits - 1) << 31);
}

template <KVFormat kFormat, int kCount>
FW_INLINE void decode_plain(const uint8_t* from, float (&out)[kCount]) {
  if constexpr (kFormat == KVFormat::q8) {
    const auto codes = load<Run<int8_t, kCount>>(from);
    FW_UNROLL for (int i = 0; i < kCount; ++i) out[i] = static_cast<float>(int{codes.at[i]});
  } else if constexpr (kCount == 1) {
    out[0] = half_to_float(load<uint16_t>(from));
  } else {
    const auto words = load<Run<uint32_t, kCount / 2>>(from);
    FW_UNROLL for (int i = 0; i < kCount / 2; ++i) {
      halves_to_floats(words.at[i], out[2 * i], out[2 * i + 1]);
    }
  }
}

// The levels of both turbo formats, which are quickest to look up in shared memory.
struct Levels {
  float of_four_bits[16], of_three_bits[8];

  FW_INLINE void fill() {
    if (thread() < 16) of_four_bits[thread()] = level<4>(thread());
    if (thread() < 8) of_three_bits[thread()] = level<3>(thread());
  }
  template <int kBits>
  FW_INLINE float of(uint32_t code) const {
    return kBits == 4 ? of_four_bits[code % 16] : of_three_bits[code % 8];
  }
};

// Decodes one dimension of kCount keys from `slot` on, which kCount divides.
template <KVFormat kFormat, int kCount>
FW_INLINE void decode_keys(const uint8_t* page, int dim, int slot, const Levels& levels,
                           float (&out)[kCount]) {
  using Words = Run<uint32_t, kCount>;
  if constexpr (kFormat == KVFormat::turbo4) {
    const Words words = load<Words>(page + dim / 8 * 64 + 4 * slot);
    FW_UNROLL for (int i = 0; i < kCount; ++i) out[i] = levels.of<4>(words.at[i] >> dim % 8 * 4);
  } else if constexpr (kFormat == KVFormat::turbo3) {
    const uint8_t* run = page + dim / kLanes * 96;
    const Words sizes = load<Words>(run + 4 * slot);
    const auto signs = load<Run<uint16_t, kCount>>(run + 64 + 2 * slot);
    FW_UNROLL for (int i = 0; i < kCount; ++i) {
      out[i] =
          levels.of<3>((sizes.at[i] >> dim % kLanes * 2 & 3u) | signs.at[i] >> dim % kLanes << 2);
    }
  } else {
    decode_plain<kFormat>(page + (dim * kLanes + slot) * (bits_of(kFormat) / 8), out);
  }
}

// Decodes kCount dimensions of one position's value from `first` on, which kCount divides.
template <KVFormat kFormat, int kCount>
FW_INLINE void decode_value(const uint8_t* value, int first, const Levels& levels,
                            float (&out)[kCount]) {
  const int vector = first / kLanes, lane = first % kLanes;
  if constexpr (kFormat == KVFormat::turbo4) {
    const auto codes = load<Run<uint8_t, kCount>>(value + vector / 2 * kLanes + lane);
    FW_UNROLL for (int i = 0; i < kCount; ++i) out[i] = levels.of<4>(codes.at[i] >> vector % 2 * 4);
  } else if constexpr (kFormat == KVFormat::turbo3) {
    const auto* halves = reinterpret_cast<const uint16_t*>(value) + 3 * vector;
    const uint32_t sizes = (halves[0] | uint32_t{halves[1]} << 16) >> 2 * lane;
    const uint32_t signs = halves[2] >> lane;
    FW_UNROLL for (int i = 0; i < kCount; ++i) {
      out[i] = levels.of<3>((sizes >> 2 * i & 3u) | signs >> i << 2);
    }
  } else {
    decode_plain<kFormat>(value + first * (bits_of(kFormat) / 8), out);
  }
}

// One head's key or value on its way into a compressed page. A half-warp stores it.
struct Entry {
  const float* x;
  uint8_t* page;
  int dim, slot;
  bool is_key;

  FW_INLINE void put(KVFormat format) const {
    const float scale = format == KVFormat::q8       ? put_bytes()
                        : format == KVFormat::turbo4 ? put_levels<4>()
                                                     : put_levels<3>();
    if (lane() == 0) {
      store(page + code_bytes(format, dim) + 2 * slot,
            float_to_half(clamp(scale, 0, kLargestHalf)));
    }
  }

 private:
  FW_INLINE static int lane() { return thread() % kLanes; }

  FW_INLINE float put_bytes() const {
    int largest = 0;
    for (int d = lane(); d < dim; d += kLanes) largest = max(largest, as<int>(abs(x[d])));
    const float scale = half_to_float(float_to_half(as<float>(max_of(largest)) * (1.0f / 127)));
    for (int d = lane(); d < dim; d += kLanes) {
      const int code = round_to_int(max(clamp(x[d] / scale, -127, 127), -127.0f));
      page[is_key ? d * kLanes + slot : slot * dim + d] = static_cast<uint8_t>(code);
    }
    return scale;
  }

  template <int kBits>
  FW_INLINE float put_levels() const {
    constexpr int kMagnitudes = 1 << (kBits - 1);
    float squares = 0, level_squares = 0;
    for (int d = lane(); d < dim; d += kLanes) squares = fma(x[d], x[d], squares);
    const float energy = sum_of(squares), size = sqrtf(energy / static_cast<float>(dim));
    uint32_t earlier = 0;
    for (int d = lane(); d < dim; d += kLanes) {
      uint32_t code = 0 > x[d] ? kMagnitudes : 0;
      FW_UNROLL for (int m = 1; m < kMagnitudes; ++m) {
        code += abs(x[d]) > (magnitude<kBits>(m - 1) + magnitude<kBits>(m)) / 2 * size;
      }
      level_squares = fma(level<kBits>(code), level<kBits>(code), level_squares);
      kBits == 4 ? put_nibble(d, code, earlier) : put_three_bits(d, code);
      earlier = code;
    }
    return sqrtf(energy / sum_of(level_squares));
  }

  // `earlier` is the code of dimension d - 16.
  FW_INLINE void put_nibble(int d, uint32_t code, uint32_t earlier) const {
    const uint32_t word = union_of<8>(code << d % 8 * 4);
    if (is_key && d % 8 == 0) store(page + d / 8 * 64 + 4 * slot, word);
    if (!is_key && d / kLanes % 2) {
      page[slot * dim / 2 + d / kGroup * kLanes + lane()] =
          static_cast<uint8_t>(earlier | code << 4);
    }
  }

  FW_INLINE void put_three_bits(int d, uint32_t code) const {
    const uint32_t sizes = union_of<kLanes>((code & 3u) << 2 * lane());
    const uint32_t signs = union_of<kLanes>(code >> 2 << lane());
    if (lane() > 0) return;
    auto* halves = reinterpret_cast<uint16_t*>(page);
    const int run = d / kLanes, at = is_key ? 48 * run + 2 * slot : 3 * (slot * dim / kLanes + run);
    halves[at] = static_cast<uint16_t>(sizes);
    halves[at + 1] = static_cast<uint16_t>(sizes >> 16);
    halves[is_key ? 48 * run + 32 + slot : at + 2] = static_cast<uint16_t>(signs);
  }
};

}  // namespace firstword::cuda
