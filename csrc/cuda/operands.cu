// Puts a matmul's rows into the forms of operands.h.
#include "cuda/operands.h"

namespace tt {
namespace {

TT_INLINE const float* source_row(const PrepareArgs& a) {
  return row_of(a.x, a.sources ? a.sources[block_index().x] : block_index().x);
}

// A thread takes a quad.
TT_INLINE void gather_floats(const PrepareArgs& a) {
  const int quad = own_column();
  if (4 * quad >= a.width) return;
  FloatGroup& out = group_of<FloatGroup>(a.out, block_index().x, quad / 8);
  out.quads[quad / 4 % 2][quad % 4] = load<Vector<float, 4>>(source_row(a) + 4 * quad);
}

// A block takes a row.
TT_INLINE void round_to_int16_rows(const PrepareArgs& a) {
  TT_SHARED(float, inverse);
  const int row = block_index().x;
  const float* x = source_row(a);
  if (thread_index() < kWarp) {
    const Int16Scale by = int16_scale_of(x, a.width, kIntLength);
    if (thread_index() == 0) a.out.scales[row] = by.scale, inverse = by.inverse;
  }
  sync_block();
  for (int quad = thread_index(); 4 * quad < a.width; quad += kRowThreads) {
    const auto values = load<Vector<float, 4>>(x + 4 * quad);
    uint32_t high = 0, low = 0;
    TT_UNROLL for (int i = 0; i < 4; i++) {
      const uint32_t rounded = round_to_int16(values.at[i], inverse);
      high |= (rounded >> 8 & 255) << 8 * i, low |= (rounded & 255) << 8 * i;
    }
    Int16Quads& out = group_of<Int16Group>(a.out, row, quad / 8).quads[quad % 4];
    out.high[quad / 4 % 2] = high, out.low[quad / 4 % 2] = low;
  }
}

// A thread takes a group. Its values are whole numbers once rounded, so their sums are exact.
TT_INLINE void round_to_byte_rows(const PrepareArgs& a) {
  const int group = own_column();
  if (group * kQuantGroup >= a.width) return;
  const float* x = source_row(a) + group * kQuantGroup;
  const float scale = byte_scale<kQuantGroup>(x), inverse = 1 / scale;
  ByteGroup out = {};
  float totals[2] = {};
  TT_UNROLL for (int i = 0; i < kQuantGroup; i++) {
    const float rounded = x[i] * inverse + kRounder;
    out.quads[i / 4 % 4].at[i / kStep] |= (to_bits(rounded) & 255) << 8 * (i % 4);
    totals[i / kStep] += rounded - kRounder;
  }
  out.scales = {scale, scale * (totals[0] + totals[1]), {scale * totals[0], scale * totals[1]}};
  group_of<ByteGroup>(a.out, block_index().x, group) = out;
}

}  // namespace
}  // namespace tt
