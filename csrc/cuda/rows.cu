// Operations that treat each row alone.
#include "common/scalar_functions.h"
#include "cuda/views.h"

namespace tt {
namespace {

TT_INLINE void place_given(const PlaceGivenArgs& a) {
  const int i = own_column();
  const float* given = a.rows[block_index().x].given;
  if (given && i < a.width) write(own_row(a.out)[i], given[a.first_column + i], a.accumulate);
}

TT_INLINE void clamp_row(const ClampArgs& a) {
  const int i = own_column();
  if (i >= a.width) return;
  const float value = own_row(a.x)[i];
  own_row(a.out)[i] = value < a.low ? a.low : value > a.high ? a.high : value;
}

TT_INLINE void rotary_angles(const RotaryAnglesArgs& a) {
  const int i = own_column();
  if (i >= a.half) return;
  const RowInfo& row = a.rows[block_index().x];
  const int position = !a.axes          ? row.position
                       : a.axes[i] == 0 ? row.rotary_0
                       : a.axes[i] == 1 ? row.rotary_1
                                        : row.rotary_2;
  const CosSin turn = cos_sin(float(position) * a.inv_freq[i]);
  float* out = own_row(a.out);
  out[i] = float(turn.cos) * a.scale, out[a.half + i] = float(turn.sin) * a.scale;
}

// A thread takes one pair.
TT_INLINE void rotate(const RotateArgs& a) {
  const int head = own_column() / a.half, i = own_column() % a.half;
  if (head >= a.num_heads) return;
  float* pair = own_row(a.heads) + head * a.head_size + i;
  const float first = pair[0], second = pair[a.half];
  const float cos = own_row(a.angles)[i], sin = own_row(a.angles)[a.half + i];
  pair[0] = first * cos - second * sin, pair[a.half] = second * cos + first * sin;
}

// A block takes the `size` columns that its y chooses. Its first warp does the sums.
TT_INLINE void norm(const NormArgs& a) {
  struct Moments {
    float mean, inverse;
  };
  TT_SHARED(Moments, moments);
  const int n = a.size, first = block_index().y * n;
  const float* x = own_row(a.x) + first;
  if (thread_index() < kWarp) {
    const float mean = a.center ? sum_over(n, [=](int i) { return x[i]; }) / n : 0;
    const float squares = sum_over(n, [=](int i) { return (x[i] - mean) * (x[i] - mean); });
    if (thread_index() == 0) moments = {mean, 1 / square_root(squares / n + a.eps)};
  }
  sync_block();
  for (int i = thread_index(); i < n; i += kRowThreads) {
    const float value = (x[i] - moments.mean) * moments.inverse * a.weight[i];
    write(own_row(a.out)[first + i], a.bias ? value + a.bias[i] : value, a.accumulate);
  }
}

TT_INLINE void add(const AddArgs& a) {
  const int i = own_column();
  if (i < a.width) write(own_row(a.out)[i], own_row(a.x)[i] * a.scale, a.accumulate);
}

TT_INLINE void scale_by_position(const ScaleByPositionArgs& a) {
  const int i = own_column(), position = a.rows[block_index().x].position;
  if (i < a.width) own_row(a.x)[i] *= scale_at_position(position, a.beta, a.period);
}

// A thread takes one number of `by`, with all the columns that it multiplies.
TT_INLINE void multiply(const MultiplyArgs& a) {
  const int i = own_column();
  if (i >= a.width) return;
  float by = own_row(a.by)[i];
  if (a.gate != Gate::kNone) own_row(a.by)[i] = by = opened(a.gate, by);
  for (int j = 0; j < a.group; j++) own_row(a.x)[i * a.group + j] *= by;
}

// From a matmul's sums to its outputs.
TT_INLINE void activate_sums(const ActivateArgs& a) {
  const int i = own_column();
  if (i >= a.width) return;
  const float* sums = own_row(a.sums);
  const bool clamps = a.activation == Activation::kClampedSwiglu;
  float value = clamps ? clamped_gate(sums[i], a.limit) : activate(a.activation, sums[i]);
  if (a.gated) value *= clamps ? clamped_up(sums[a.width + i], a.limit) : sums[a.width + i];
  write(own_row(a.out)[i], value, a.accumulate);
}

TT_INLINE void clear(const ClearArgs& a) {
  if (own_column() < a.width) own_row(a.out)[own_column()] = 0;
}

}  // namespace
}  // namespace tt
