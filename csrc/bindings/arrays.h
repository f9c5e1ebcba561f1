// The arrays that Python hands over. Kernels trust their arguments, so this folder checks every
// shape, type and index. No other folder knows Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "runtime/cpu.h"

namespace firstword {

namespace nb = nanobind;

template <class T, int kDims>
using Dense = nb::ndarray<T, nb::ndim<kDims>, nb::c_contig, nb::device::cpu>;
using Buffer = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using Vector = Dense<const float, 1>;
using GroupBuffer = nb::ndarray<uint8_t, nb::ndim<2>, nb::device::cpu>;
using PageArray = nb::ndarray<uint8_t, nb::ndim<3>, nb::device::cpu>;
using StateArray = nb::ndarray<float, nb::ndim<3>, nb::device::cpu>;
using Ints = std::vector<int32_t>;

// Keeps every index computation within int.
constexpr size_t kMaxDimension = 1 << 24;
constexpr int kMaxRows = 32768;
constexpr int kMaxCacheGroups = 1024;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline int dimension(size_t size) {
  require(size > 0 && size <= kMaxDimension, "a dimension is empty or too large");
  return static_cast<int>(size);
}

inline void require_aligned(const void* data) {
  require(reinterpret_cast<uintptr_t>(data) % 4 == 0, "an array is not aligned to four bytes");
}

inline bool all_below(const Ints& values, size_t limit) {
  return std::all_of(values.begin(), values.end(), [&](int32_t value) {
    return value >= 0 && static_cast<size_t>(value) < limit;
  });
}

inline int index_of(const std::string& name, std::span<const char* const> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw std::invalid_argument("the kernels do not know " + name);
  return static_cast<int>(found - names.begin());
}

inline Layout layout_named(const std::string& name) {
  return static_cast<Layout>(index_of(name, kLayoutNames));
}

inline KVFormat kv_format_named(const std::string& name) {
  return static_cast<KVFormat>(index_of(name, kKVFormatNames));
}

inline size_t panels_in(size_t rows) { return (rows + kLanes - 1) / kLanes; }

struct Isa {
  const Kernels* kernels;
};

inline const Kernels& any_kernels() {
  static const Kernels* const scalar = runnable_kernels().back();
  return *scalar;
}

inline size_t panel_bytes(Layout layout, size_t columns) {
  return any_kernels().panel_bytes(layout, dimension(columns));
}

inline size_t page_bytes(KVFormat format, int head_dim) {
  require(head_dim > 0 && head_dim <= kMaxHeadDim, "the head size is out of range");
  require(format == KVFormat::f16 || head_dim % kGroup == 0,
          "the head size does not fit the format");
  return any_kernels().page_bytes(format, head_dim);
}

struct LayerCache {
  LayerCache(PageArray array, int head_dim, const std::string& key_format,
             const std::string& value_format, int window, int cache_group, bool bidirectional,
             bool sees_images)
      : owner(array) {
    const KVFormat keys = kv_format_named(key_format), values = kv_format_named(value_format);
    require(window >= 0, "the window is negative");
    const size_t key_bytes = page_bytes(keys, head_dim), head_bytes = array.shape(2);
    const size_t stride = array.stride(0);
    const bool is_latent = head_bytes == key_bytes && keys == values && window == 0;
    require(is_latent || head_bytes == key_bytes + page_bytes(values, head_dim),
            "the pages have the wrong size");
    require(array.stride(2) == 1 && array.stride(0) > 0 && stride % 4 == 0 &&
                (array.shape(1) == 1 || array.stride(1) == static_cast<int64_t>(head_bytes)),
            "a block's pages are not contiguous");
    require(is_latent + bidirectional + sees_images <= 1, "attention is of one kind at most");
    pages = {array.data(), keys,        values,        dimension(array.shape(1)),
             head_dim,     key_bytes,   head_bytes,    stride,
             window,       cache_group, bidirectional, sees_images};
  }

  Pages pages;
  PageArray owner;
};

inline size_t state_floats(int key_dim, int value_dim, int taps) {
  require(key_dim > 0 && key_dim <= kMaxStateDim && value_dim > 0 && value_dim <= kMaxStateDim &&
              taps > 0 && taps <= kMaxTaps,
          "a size of the recurrent state is out of range");
  const size_t matrix = (value_dim + kGroup - 1) / kGroup * kGroup * key_dim;
  return matrix + panels_in((taps - 1) * (2 * key_dim + value_dim)) * kLanes;
}

struct PackedMatrix {
  PackedMatrix(const std::string& layout, size_t rows, size_t columns,
               Dense<const uint8_t, 2> panels)
      : matrix{layout_named(layout), dimension(rows), dimension(columns), panels.data(),
               panels.shape(1)},
        owner(panels) {
    require(panels.shape(0) == panels_in(rows) &&
                panels.shape(1) == panel_bytes(matrix.layout, columns),
            "the panels do not have the matrix's shape");
    require_aligned(panels.data());
  }

  Matrix matrix;
  Dense<const uint8_t, 2> owner;
};

inline int thread_count(int threads) {
  require(threads > 0 && threads <= 1024, "the thread count is out of range");
  return threads;
}

}  // namespace firstword
