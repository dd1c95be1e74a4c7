// The forms of a matmul's rows. Each is cut into groups of 32 inputs: two steps of four quads.
//
// Integers are stored as [group][row], and a group's words by the quad and then the step, so that
// a warp reads what the tensor cores need of 8 rows with one load.
#pragma once

#include "common/quantized.h"
#include "cuda/views.h"

namespace tt {
namespace {

constexpr int kStep = 16;  // inputs

struct FloatGroup {
  Vector<float, 4> quads[2][4];  // [step][quad]
};

// An int16 is a signed high byte and an unsigned low one, which the byte instructions can take.
struct alignas(16) Int16Quads {
  uint32_t high[2], low[2];  // [step]
};
struct Int16Group {
  Int16Quads quads[4];
};

// As InputGroup in isa/matmul_set.h. The totals are sums of the rounded values, times the scale.
struct alignas(16) ByteScales {
  float scale, total, half_totals[2];
};
struct ByteGroup {
  Vector<uint32_t, 2> quads[4];  // [step]
  ByteScales scales;
};

template <class Group>
TT_INLINE Group& group_of(const Operand& x, int row, int group) {
  return *reinterpret_cast<Group*>(x.data + row * x.row_stride + group * x.group_stride);
}

}  // namespace
}  // namespace tt
