// Defines vectors of sixteen lanes (F32, I32, U32), made of as many registers as the machine needs.
// Kernels use only these types, so the order of their arithmetic cannot depend on the instruction
// set.
//
// Each instruction set's header supplies:
//   - the register types RegF, RegI and RegU, and the reg_* functions;
//   - the size of a matmul tile: k*Accumulators vectors of sums, over at most k*Rows input rows;
//   - RegDot<bits>, which sums (code - 2^(bits-1)) * activation over one quantization group.
//
// RegDot is called as start(bias), then add() for every four columns, then finish(). `bias` is the
// zero point's term, -2^(bits-1) * sum(activations). An implementation that multiplies the unsigned
// codes as they are starts from it, and one that centres the codes first ignores it. With
// kSumsInWords, a lane holds two int16 sums until finish(), and `bias` is Group's `word_biases`,
// which start() itself multiplies by 2^(bits-1).
//
// A header may also define FW_WORD_PRODUCTS, and then supplies what kernels/winograd.h needs.
#pragma once

// The tests' own builds do not force inlining, since compiling every inlined copy takes minutes.
#if defined(__SANITIZE_ADDRESS__) || defined(FW_QUICK_BUILD)
#define FW_LAMBDA
#else
#define FW_LAMBDA __attribute__((always_inline))
#endif
#define FW_INLINE inline FW_LAMBDA
// Unrolling keeps a tile in registers. On the scalar path it would only slow the build.
#ifdef FW_SCALAR
#define FW_UNROLL
#else
#define FW_UNROLL _Pragma("GCC unroll 16")
#endif
#define FW_EACH_REG FW_UNROLL for (int i = 0; i < kRegs; ++i)

#include FW_ISA_HEADER
#include "kernels/api.h"

namespace firstword::FW_ISA {

constexpr int kRegs = kLanes / kRegLanes;

template <class Reg>
struct Lanes {
  Reg reg[kRegs];
};
using F32 = Lanes<RegF>;
using I32 = Lanes<RegI>;
using U32 = Lanes<RegU>;

// These replace std::min and std::max. The linker keeps one copy of a template that is shared
// between instruction sets, and it may be one that this CPU cannot run.
template <class T>
FW_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
FW_INLINE constexpr T greater(T a, T b) {
  return a > b ? a : b;
}

FW_INLINE F32 splat(float x) {
  F32 out;
  FW_EACH_REG out.reg[i] = reg_splat(x);
  return out;
}
FW_INLINE U32 splat(uint32_t x) {
  U32 out;
  FW_EACH_REG out.reg[i] = RegU{} + x;
  return out;
}

#define FW_OPERATOR(op)                                                 \
  template <class Reg>                                                  \
  FW_INLINE Lanes<Reg> operator op(Lanes<Reg> a, const Lanes<Reg>& b) { \
    FW_EACH_REG a.reg[i] = a.reg[i] op b.reg[i];                        \
    return a;                                                           \
  }                                                                     \
  template <class Reg, class Number>                                    \
  FW_INLINE Lanes<Reg> operator op(Lanes<Reg> a, Number b) {            \
    FW_EACH_REG a.reg[i] = a.reg[i] op b;                               \
    return a;                                                           \
  }
FW_OPERATOR(+)
FW_OPERATOR(-)
FW_OPERATOR(*)
FW_OPERATOR(/)
FW_OPERATOR(&)
FW_OPERATOR(|)
FW_OPERATOR(^)
FW_OPERATOR(<<)
FW_OPERATOR(>>)
#undef FW_OPERATOR

template <class To, class Reg>
FW_INLINE To as(const Lanes<Reg>& x) {
  To out;
  FW_EACH_REG out.reg[i] = __builtin_bit_cast(decltype(+out.reg[0]), x.reg[i]);
  return out;
}

FW_INLINE F32 fma(const F32& a, const F32& b, F32 c) {
  FW_EACH_REG c.reg[i] = reg_fma(a.reg[i], b.reg[i], c.reg[i]);
  return c;
}

// Each lane is a > b ? a : b, so a NaN on either side gives b.
FW_INLINE F32 max(F32 a, const F32& b) {
  FW_EACH_REG a.reg[i] = reg_max(a.reg[i], b.reg[i]);
  return a;
}
FW_INLINE I32 max(I32 a, const I32& b) {
  FW_EACH_REG a.reg[i] = a.reg[i] > b.reg[i] ? a.reg[i] : b.reg[i];
  return a;
}

// Each lane is a > b ? yes : no.
FW_INLINE F32 where_greater(const F32& a, const F32& b, const F32& yes, F32 no) {
  FW_EACH_REG no.reg[i] = a.reg[i] > b.reg[i] ? yes.reg[i] : no.reg[i];
  return no;
}

// Bit i is set where lane i of a is greater than that of b.
FW_INLINE uint32_t greater_bits(const F32& a, const F32& b) {
  uint32_t bits = 0;
  FW_EACH_REG bits |= reg_greater(a.reg[i], b.reg[i]) << i * kRegLanes;
  return bits;
}

FW_INLINE F32 to_float(const I32& x) {
  F32 out;
  FW_EACH_REG out.reg[i] = reg_to_float(x.reg[i]);
  return out;
}

template <class Vector>
FW_INLINE Vector load_bits(const void* from) {
  Vector out;
  FW_EACH_REG std::memcpy(&out.reg[i], static_cast<const uint32_t*>(from) + i * kRegLanes,
                          sizeof out.reg[i]);
  return out;
}
FW_INLINE F32 load(const float* from) { return load_bits<F32>(from); }
FW_INLINE void store(float* to, const F32& x) {
  FW_EACH_REG std::memcpy(to + i * kRegLanes, &x.reg[i], sizeof x.reg[i]);
}

// These two touch only `count` floats of memory. A load sets the other lanes to `fill`.
FW_INLINE F32 load(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : fill;
  return load(lanes);
}
FW_INLINE void store(float* to, const F32& x, int count) {
  if (count >= kLanes) return store(to, x);
  float lanes[kLanes];
  store(lanes, x);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

FW_INLINE F32 load_f16(const void* from) {
  F32 out;
  FW_EACH_REG out.reg[i] = reg_load_f16(static_cast<const uint16_t*>(from) + i * kRegLanes);
  return out;
}
FW_INLINE F32 load_bf16(const void* from) {
  U32 out;
  FW_EACH_REG out.reg[i] = reg_load_u16(static_cast<const uint16_t*>(from) + i * kRegLanes);
  return as<F32>(out << 16);
}
FW_INLINE I32 load_i8(const void* from) {
  I32 out;
  FW_EACH_REG out.reg[i] = reg_load_i8(static_cast<const int8_t*>(from) + i * kRegLanes);
  return out;
}
FW_INLINE I32 load_u8(const void* from) {
  I32 out;
  FW_EACH_REG out.reg[i] = reg_load_u8(static_cast<const uint8_t*>(from) + i * kRegLanes);
  return out;
}
FW_INLINE void store_f16(void* to, const F32& x) {
  FW_EACH_REG reg_store_f16(static_cast<uint16_t*>(to) + i * kRegLanes, x.reg[i]);
}
// Lanes must already lie within int8.
FW_INLINE void store_i8(int8_t* to, const I32& x) {
  FW_EACH_REG reg_store_i8(to + i * kRegLanes, x.reg[i]);
}

// Looks each lane up in `table` by the low kBits bits of its index. The second half of the table
// must repeat the first for three bits, and be its negative for four.
template <int kBits>
FW_INLINE F32 lookup(const float (&table)[16], const U32& index) {
  F32 out;
  FW_EACH_REG {
    out.reg[i] = kBits == 3 ? reg_lookup8(table, index.reg[i]) : reg_lookup16(table, index.reg[i]);
  }
  return out;
}

// Replaces each byte, which must be below 16, by that one of the table's sixteen bytes.
FW_INLINE U32 lookup_bytes(const void* table, U32 bytes) {
  FW_EACH_REG bytes.reg[i] = reg_lookup_bytes(static_cast<const uint8_t*>(table), bytes.reg[i]);
  return bytes;
}

FW_INLINE F32 lane_numbers() {
  static constexpr float kNumbers[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

template <class T, int kCount, class Reg, class Combine>
FW_INLINE T fold_register(Reg x, Combine combine) {
  if constexpr (kCount == 1) {
    return __builtin_bit_cast(T, x);
  } else if constexpr (kCount == 2) {
    return combine(T{x[0]}, T{x[1]});
  } else {
    typedef T Half __attribute__((vector_size(kCount * 2)));
    Half low, high;
    std::memcpy(&low, &x, sizeof low);
    std::memcpy(&high, reinterpret_cast<const char*>(&x) + sizeof low, sizeof high);
    return fold_register<T, kCount / 2>(combine(low, high), combine);
  }
}

// Reduces the lanes to one number. Every instruction set uses the same order, so that rounding is
// the same: lane i is combined with lane i + 8, then i + 4, i + 2 and i + 1.
template <class T, class Reg, class Combine>
FW_INLINE T fold(Lanes<Reg> x, Combine combine) {
  FW_UNROLL for (int half = kRegs / 2; half > 0; half /= 2) {
    FW_UNROLL for (int i = 0; i < half; ++i) x.reg[i] = combine(x.reg[i], x.reg[i + half]);
  }
  return fold_register<T, kRegLanes>(x.reg[0], combine);
}

constexpr auto kAdd = [](auto a, auto b) FW_LAMBDA { return a + b; };
constexpr auto kMax = [](auto a, auto b) FW_LAMBDA { return a > b ? a : b; };
FW_INLINE float sum_of(const F32& x) { return fold<float>(x, kAdd); }
FW_INLINE int32_t sum_of(const I32& x) { return fold<int32_t>(x, kAdd); }
FW_INLINE float max_of(const F32& x) { return fold<float>(x, kMax); }
FW_INLINE int32_t max_of(const I32& x) { return fold<int32_t>(x, kMax); }

// Calls body(first, count) for each vector's worth of [0, width). Only the last call can have a
// count below kLanes, so the compiler drops the handling of short vectors from the others.
template <class Body>
FW_INLINE void for_lanes(int width, Body body) {
  int first = 0;
  for (; first + kLanes <= width; first += kLanes) body(first, kLanes);
  if (first < width) body(first, width - first);
}

// Turns a run-time count from 1 to kMost into a template argument, by calling
// body.operator()<count>().
template <int kMost, class Body>
FW_INLINE void with_constant(int count, Body body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body.template operator()<kMost>();
}

// Applies RegDot to all sixteen lanes.
template <int kBits>
struct Dot {
  using Reg = RegDot<kBits>;
  using Weights = Lanes<typename Reg::Weights>;
  static constexpr bool kSumsInWords = Reg::kSumsInWords;

  FW_INLINE static Weights prepare(const U32& codes) {
    Weights out;
    FW_EACH_REG out.reg[i] = Reg::prepare(codes.reg[i]);
    return out;
  }
  FW_INLINE static I32 start(RegI bias) {
    I32 out;
    FW_EACH_REG out.reg[i] = Reg::start(bias);
    return out;
  }
  FW_INLINE static I32 add(I32 sum, const Weights& weights, const int8_t* four) {
    FW_EACH_REG sum.reg[i] = Reg::add(sum.reg[i], weights.reg[i], four);
    return sum;
  }
  FW_INLINE static I32 finish(I32 sum) {
    FW_EACH_REG sum.reg[i] = Reg::finish(sum.reg[i]);
    return sum;
  }
};

}  // namespace firstword::FW_ISA
