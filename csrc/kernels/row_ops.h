// The arguments of every operation that maps one row to one row. The kernels are in rows.h.
//
// Each struct has the name of its class in firstword/graph/ops/, and a `read` that says how
// its arguments must look. `read` is called with one of two sources. The bindings' source takes the
// call's input buffers in order and the Python object's attributes by name, and checks them. The
// self-check's source makes up random data, and tries every combination of flags, choices, optional
// arguments and listed sample sizes. A source offers:
//
//   input(), input(width), has_input()    the next input, of any width or of this one
//   output(width), quantized_output(width)
//   number(name), flag(name), choice(name, names), size(name, {samples})
//   floats(name, count), optional_floats(name, count), padded_floats(name, rows, columns, stride)
//   halves(name, rows, columns)           rows of f16, each padded to whole vectors
//   rank_starts(name, slots)              where each slot's rows start, and the last one's end
//   in_head()                             whether the rows are logit rows; refuses those of experts
//   embedding_table(name, index)          also limits that index in a step
//   uses_positions()                      refuses the operation among the logit rows
//   require(condition, message)
//
// `read` is a template that no kernel instantiates, so it is never compiled for an instruction set.
#pragma once

#include "kernels/types.h"

// Each line pairs a struct with its kernel, and makes the slot in Kernels, the entry in every
// instruction set's table, the binding and the self-check.
#define FW_ROW_OPS(X)            \
  X(Embed, embed)                \
  X(Constant, constant)          \
  X(Add, add)                    \
  X(Scale, scale)                \
  X(SoftCap, soft_cap)           \
  X(Clamp, clamp_row)            \
  X(Columns, columns)            \
  X(Repeat, repeat)              \
  X(Concatenate, concatenate)    \
  X(Norm, norm)                  \
  X(Activate, activate)          \
  X(ClampedGLU, clamped_glu)     \
  X(Angles, angles)              \
  X(PositionGain, position_gain) \
  X(Rotate, rotate)              \
  X(MixHeads, mix_heads)         \
  X(AdapterSlots, adapter_slots) \
  X(Adapt, adapt)                \
  X(Quantize, quantize)          \
  X(Route, route)                \
  X(SigmoidRoute, sigmoid_route)

namespace firstword {

struct Embed {
  Matrix table;
  EmbedIndex index;
  Rows out;

  void read(auto& from) {
    index = static_cast<EmbedIndex>(from.choice("index", kEmbedIndexNames));
    table = from.embedding_table("table", index);
    out = from.output(table.columns);
  }
};

struct Constant {
  const float* values;
  Rows out;

  void read(auto& from) {
    out = from.output(from.size("width", {19}));
    values = from.floats("values", out.width);
  }
};

struct Add {
  Rows a, b, out;

  void read(auto& from) {
    a = from.input();
    b = from.input(a.width);
    out = from.output(a.width);
  }
};

struct Scale {
  Rows x;
  float gain;
  Rows out;

  void read(auto& from) {
    x = from.input();
    gain = from.number("gain");
    out = from.output(x.width);
  }
};

// limit * tanh(x / limit)
struct SoftCap {
  Rows x;
  float limit;
  Rows out;

  void read(auto& from) {
    x = from.input();
    limit = from.number("limit");
    out = from.output(x.width);
  }
};

struct Clamp {
  Rows x;
  float low, high;
  Rows out;

  void read(auto& from) {
    x = from.input();
    low = from.number("low");
    high = from.number("high");
    out = from.output(x.width);
  }
};

// Of every `period` columns, this keeps `count` from `first` on.
struct Columns {
  Rows x;
  int first, count, period;
  Rows out;

  void read(auto& from) {
    x = from.input();
    first = from.size("first", {1});
    count = from.size("count", {3});
    period = from.size("period", {x.width / 2});
    from.require(count > 0 && first + count <= period && x.width % period == 0,
                 "the columns are out of range");
    out = from.output(x.width / period * count);
  }
};

struct Repeat {
  Rows x;
  int times;
  Rows out;

  void read(auto& from) {
    x = from.input();
    times = from.size("times", {3});
    out = from.output(int64_t{x.width} * times);
  }
};

// Each head of the output is that head of `a`, and then that head of `b`.
struct Concatenate {
  Rows a, b;
  int heads;
  Rows out;

  void read(auto& from) {
    a = from.input();
    b = from.input();
    heads = from.size("heads", {2});
    from.require(heads > 0 && a.width % heads == 0 && b.width % heads == 0,
                 "the heads do not fill a row");
    out = from.output(a.width + b.width);
  }
};

struct Norm {
  Rows x;
  int head_dim;         // each run of this many columns is normalized by itself
  const float* weight;  // [head_dim], or null
  const float* bias;    // [head_dim], or null
  float epsilon;
  bool centre;  // LayerNorm, as opposed to RMSNorm
  Rows out;

  void read(auto& from) {
    x = from.input();
    head_dim = from.size("head_dim", {x.width, x.width / 2});
    from.require(head_dim > 0 && x.width % head_dim == 0, "the heads do not fill a row");
    weight = from.optional_floats("weight", head_dim);
    bias = from.optional_floats("bias", head_dim);
    epsilon = from.number("epsilon");
    centre = from.flag("centre");
    out = from.output(x.width);
  }
};

struct Activate {
  Activation function;
  Rows x;       // may have one column, which then gates the whole row
  Rows factor;  // its data is null if the operation has no factor
  Rows out;

  void read(auto& from) {
    function = static_cast<Activation>(from.choice("function", kActivationNames));
    x = from.input();
    factor = from.has_input() ? from.input() : Rows{};
    out = from.output(factor.data ? factor.width : x.width);
    from.require(x.width == 1 || x.width == out.width, "the factor has the wrong width");
  }
};

struct ClampedGLU {
  Rows gate, up;
  float alpha, limit;
  Rows out;

  void read(auto& from) {
    gate = from.input();
    up = from.input(gate.width);
    alpha = from.number("alpha");
    limit = from.number("limit");
    out = from.output(gate.width);
  }
};

struct PositionGain {
  float strength;
  int period;
  Rows out;

  void read(auto& from) {
    from.uses_positions();
    strength = from.number("strength");
    period = from.size("period", {2});
    from.require(period > 0, "the period is zero");
    out = from.output(1);
  }
};

struct Angles {
  Rows shifts;        // from a row's position to its place on each axis; its data may be null
  const float* axes;  // the column of `shifts` that each pair takes
  const float* frequencies;
  float gain;
  Rows out;  // cosines, then sines

  void read(auto& from) {
    from.uses_positions();
    const int pairs = from.size("pairs", {19});
    shifts = from.has_input() ? from.input() : Rows{};
    axes = shifts.data ? from.floats("axes", pairs) : nullptr;
    frequencies = from.floats("frequencies", pairs);
    gain = from.number("gain");
    out = from.output(2 * pairs);
  }
};

struct Rotate {
  Rows x, angles;
  int head_dim;
  Rows out;

  void read(auto& from) {
    x = from.input();
    angles = from.input(2 * from.size("pairs", {x.width / 2, 3}));
    head_dim = from.size("head_dim", {x.width});
    from.require(angles.width <= head_dim && x.width % head_dim == 0,
                 "the angles do not fit a head");
    out = from.output(x.width);
  }
};

// For each head, out = ((x - centre) * gain) matrix.
struct MixHeads {
  Rows x;
  int from_dim, to_dim;
  const float* centres;  // [x.width]
  const float* gains;    // [x.width]
  const float* matrix;   // [from_dim][to_dim rounded up to two vectors]
  Rows out;

  void read(auto& from) {
    x = from.input();
    from_dim = from.size("from_dim", {x.width});
    to_dim = from.size("to_dim", {x.width});
    from.require(from_dim > 0 && from_dim <= kMaxHeadDim && x.width % from_dim == 0,
                 "the matrix does not fit a head");
    centres = from.floats("centres", x.width);
    gains = from.floats("gains", x.width);
    out = from.output(int64_t{x.width} / from_dim * to_dim);
    matrix =
        from.padded_floats("matrix", from_dim, to_dim, (to_dim + kGroup - 1) / kGroup * kGroup);
  }
};

// For each of a row's chosen experts, gives the row's adapter * num_experts + that expert.
struct AdapterSlots {
  Rows routes;
  int num_experts;
  Rows out;

  void read(auto& from) {
    from.uses_positions();
    routes = from.input();
    num_experts = from.size("num_experts", {5});
    out = from.output(routes.width / 2);
  }
};

// out = y + ((x down^T) * gains) up, over the rows of those three that belong to the row's slot.
struct Adapt {
  Rows y, x;
  Rows expert_slots;  // if its data is null, a row's slot is its adapter
  bool in_head;
  int slots;
  const int32_t* starts;
  const uint16_t *down, *up;
  const float* gains;
  Rows out;

  void read(auto& from) {
    y = from.input();
    x = from.input();
    expert_slots = from.has_input() ? from.input(1) : Rows{};
    in_head = !expert_slots.data && from.in_head();
    slots = from.size("slots", {3});
    starts = from.rank_starts("starts", slots);
    down = from.halves("down", starts[slots], x.width);
    up = from.halves("up", starts[slots], y.width);
    gains = from.floats("gains", starts[slots]);
    out = from.output(y.width);
  }
};

struct Quantize {
  Rows x;
  GroupRows out;

  void read(auto& from) {
    x = from.input();
    out = from.quantized_output(x.width);
  }
};

// Chooses a row's experts. `out` has their numbers, likeliest first, and then their weights.
struct Route {
  Rows logits;
  bool normalize;      // so that the chosen weights sum to 1
  const float* gains;  // on each expert's weight, or null
  Rows out;

  void read(auto& from) {
    logits = from.input();
    const int choices = from.size("choices", {3});
    from.require(choices <= logits.width && logits.width <= kMaxExperts,
                 "the routes do not fit the experts");
    normalize = from.flag("normalize");
    gains = from.optional_floats("gains", logits.width);
    out = from.output(2 * choices);
  }
};

// Its output is like that of Route. Experts are chosen only among the best groups of neighbours.
struct SigmoidRoute {
  Rows logits;
  const float* biases;  // on the choice alone, or null
  int groups, kept_groups;
  bool normalize;
  float epsilon, gain;
  Rows out;

  void read(auto& from) {
    logits = from.input();
    const int choices = from.size("choices", {3});
    groups = from.size("groups", {2});
    kept_groups = from.size("kept_groups", {1, 2});
    from.require(logits.width <= kMaxExperts && kept_groups > 0 && kept_groups <= groups &&
                     logits.width % groups == 0 && choices <= logits.width / groups * kept_groups &&
                     (kept_groups == groups || logits.width >= 2 * groups),
                 "the routes do not fit the experts");
    biases = from.optional_floats("biases", logits.width);
    normalize = from.flag("normalize");
    epsilon = from.number("epsilon");
    gain = from.number("gain");
    out = from.output(2 * choices);
  }
};

}  // namespace firstword
