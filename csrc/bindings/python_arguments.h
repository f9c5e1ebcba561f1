// Reads a row operation's arguments from Python, and checks each as the operation's `read` asks.
// kernels/row_ops.h describes the methods.
#pragma once

#include "bindings/checked_program.h"

namespace firstword {

class PythonArguments {
 public:
  PythonArguments(CheckedProgram& program, std::vector<Buffer> inputs, nb::callable attribute,
                  nb::object out)
      : program_(program), inputs_(std::move(inputs)), attribute_(attribute), out_(out) {}

  bool has_input() const { return next_input_ < inputs_.size(); }
  Rows input() { return program_.rows(next_input()); }
  Rows input(int width) { return program_.rows(next_input(), width); }
  Rows output(int64_t width) { return program_.rows(exactly<Buffer>(out_), width); }
  GroupRows quantized_output(int width) {
    return program_.groups(exactly<GroupBuffer>(out_), width);
  }

  // A checkpoint stores a number as a vector of one.
  float number(const char* name) {
    const nb::object value = attribute_(name);
    Vector stored;
    return nb::try_cast(value, stored, false) ? *program_.floats(stored, 1)
                                              : nb::cast<float>(value);
  }
  bool flag(const char* name) { return nb::cast<bool>(attribute_(name)); }
  int choice(const char* name, std::span<const char* const> names) {
    return index_of(nb::cast<std::string>(attribute_(name)), names);
  }
  int size(const char* name, std::initializer_list<int> /* samples */) {
    const auto value = nb::cast<int64_t>(attribute_(name));
    require(value >= 0 && value <= static_cast<int64_t>(kMaxDimension), "a size is out of range");
    return static_cast<int>(value);
  }

  const float* floats(const char* name, int count) {
    return program_.floats(exactly<Vector>(attribute_(name)), count);
  }
  const float* optional_floats(const char* name, int count) {
    return attribute_(name).is_none() ? nullptr : floats(name, count);
  }
  const float* padded_floats(const char* name, size_t rows, size_t columns, size_t stride) {
    const auto given = nb::cast<Dense<const float, 2>>(attribute_(name));
    require(given.shape(0) == rows && given.shape(1) == columns, "a matrix has the wrong shape");
    require_aligned(given.data());
    auto& copy = program_.padded_copies_.emplace_back(rows * stride);
    for (size_t row = 0; row < rows; ++row) {
      std::copy_n(given.data() + row * columns, columns, copy.data() + row * stride);
    }
    return copy.data();
  }
  const uint16_t* halves(const char* name, size_t rows, size_t columns) {
    const auto given = exactly<Dense<const uint16_t, 2>>(attribute_(name));
    require(given.shape(0) == rows && given.shape(1) == panels_in(columns) * kLanes,
            "a matrix has the wrong shape");
    return program_.keep(given);
  }
  const int32_t* rank_starts(const char* name, size_t slots) {
    Ints& starts = program_.rank_starts_.emplace_back(nb::cast<Ints>(attribute_(name)));
    require(starts.size() == slots + 1 && starts[0] == 0, "each slot needs a start");
    for (size_t i = 0; i < slots; ++i) {
      const int64_t rank = int64_t{starts[i + 1]} - starts[i];
      require(rank >= 0 && rank <= kMaxRank && rank % kRankGroup == 0, "a rank is out of range");
    }
    return starts.data();
  }
  bool in_head() {
    require(program_.program_.fanout() == 1, "this takes a row for each token");
    return program_.program_.in_head();
  }
  Matrix embedding_table(const char* name, EmbedIndex index) {
    uses_positions();
    const nb::object table = attribute_(name);
    const Matrix matrix = program_.matrix(nb::cast<const PackedMatrix&>(table));
    program_.limit(index, matrix.rows);
    return matrix;
  }

  void uses_positions() { program_.require_body(); }
  void require(bool condition, const char* message) { firstword::require(condition, message); }

 private:
  // A converted array would be a copy, and the kernel would write to the copy.
  template <class Array>
  Array exactly(const nb::object& value) {
    Array array;
    require(nb::try_cast(value, array, false) && array.is_valid(), "an array has the wrong type");
    return array;
  }

  const Buffer& next_input() {
    require(has_input(), "an input is missing");
    return inputs_[next_input_++];
  }

  CheckedProgram& program_;
  const std::vector<Buffer> inputs_;
  const nb::callable attribute_;
  const nb::object out_;
  size_t next_input_ = 0;
};

inline void CheckedProgram::row_op(const std::string& name, std::vector<Buffer> inputs,
                                   nb::callable attribute, nb::object out) {
  PythonArguments arguments(*this, std::move(inputs), attribute, out);
#define FW_BIND(Op, kernel)                                       \
  if (name == #Op) {                                              \
    Op op{};                                                      \
    op.read(arguments);                                           \
    require(!arguments.has_input(), "there are too many inputs"); \
    return program_.add_row_op(&Kernels::kernel, op);             \
  }
  FW_ROW_OPS(FW_BIND)
#undef FW_BIND
  throw std::invalid_argument("the CPU has no kernel for " + name);
}

}  // namespace firstword
