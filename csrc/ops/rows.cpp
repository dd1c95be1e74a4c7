// Operations that treat each row alone.
#include <algorithm>

#include "common/scalar_functions.h"
#include "ops/ops.h"

namespace tt::ops {

void embed(Stage& stage, BufferPtr out, MatrixPtr table, float scale, bool by_position) {
  stage.add_row_op({out}, [=](const Rows& rows, int r) {
    table->read_row((by_position ? rows.positions : rows.token_ids)[r], out->row(r), scale,
                    by_position);
  });
}

void place_given(Stage& stage, BufferPtr out, int first_column, bool accumulate) {
  stage.add_row_op({out}, [=, &set = stage.kernels.set](const Rows& rows, int r) {
    if (const GivenRows* given = rows.span_of[r]->given_at(rows.positions[r])) {
      const float* from = given->vectors + size_t(rows.positions[r] - given->start) * given->width;
      set.add(out->row(r), from + first_column, out->width, 1, accumulate);
    }
  });
}

void clamp(Stage& stage, Columns out, Columns x, float low, float high) {
  stage.add_row_op({out, x}, [=](const Rows&, int r) {
    std::transform(x.row(r), x.row(r) + x.width, out.row(r), [=](float value) {
      return value < low ? low : value > high ? high : value;
    });
  });
}

void rotary_angles(Stage& stage, BufferPtr out, Values inv_freq, Values axes, float scale) {
  const size_t half = inv_freq.size();
  stage.add_row_op({out}, [=](const Rows& rows, int r) {
    const Span& span = *rows.span_of[r];
    const bool has_axes = !axes.empty() && !span.rotary_positions.empty();
    const size_t own = size_t(rows.positions[r] - span.start) * kRotaryAxes;
    for (size_t i = 0; i < half; i++) {
      const int position = has_axes ? span.rotary_positions[own + int(axes[i])] : rows.positions[r];
      // The angle is rounded to float32, as transformers rounds it.
      const CosSin turn = cos_sin(float(position) * inv_freq[i]);
      out->row(r)[i] = float(turn.cos) * scale, out->row(r)[half + i] = float(turn.sin) * scale;
    }
  });
}

void rotate(Stage& stage, Columns heads, BufferPtr angles, int head_size) {
  stage.add_row_op({heads, angles}, [=, &set = stage.kernels.set](const Rows&, int r) {
    for (int at = 0; at < heads.width; at += head_size) {
      set.rotate(heads.row(r) + at, angles->row(r), angles->width / 2);
    }
  });
}

void norm(Stage& stage, Columns out, Columns x, Values weight, Values bias, float eps, bool center,
          bool accumulate) {
  const int n = weight.size();
  stage.add_row_op({out, x}, [=, &set = stage.kernels.set](const Rows&, int r) {
    for (int at = 0; at < x.width; at += n) {
      set.norm(out.row(r) + at, x.row(r) + at, n, weight.data(), bias.or_null(), eps, center,
               accumulate);
    }
  });
}

void add(Stage& stage, Columns out, Columns x, float scale, bool accumulate) {
  stage.add_row_op({out, x}, [=, &set = stage.kernels.set](const Rows&, int r) {
    set.add(out.row(r), x.row(r), x.width, scale, accumulate);
  });
}

void multiply(Stage& stage, Columns x, Columns by, Gate gate) {
  const int group = x.width / by.width;
  stage.add_row_op({x, by}, [=, &set = stage.kernels.set](const Rows&, int r) {
    set.activate_gate(by.row(r), by.width, gate);
    if (group == 1) return set.multiply(x.row(r), by.row(r), x.width);
    for (int i = 0; i < by.width; i++) {
      set.add(x.row(r) + i * group, x.row(r) + i * group, group, by.row(r)[i], false);
    }
  });
}

void scale_by_position(Stage& stage, Columns x, float beta, int period) {
  stage.add_row_op({x}, [=, &set = stage.kernels.set](const Rows& rows, int r) {
    const float scale = scale_at_position(rows.positions[r], beta, period);
    set.add(x.row(r), x.row(r), x.width, scale, false);
  });
}

void hidden_states(Stage& stage, BufferPtr x, int layer) {
  stage.add_row_op({x}, [=](const Rows& rows, int r) {
    const Span& span = *rows.span_of[r];
    for (size_t i = 0; i < span.hidden_layers.size(); i++) {
      const size_t row = i * span.token_ids.size() + rows.positions[r] - span.start;
      if (span.hidden_layers[i] != layer) continue;
      std::copy_n(x->row(r), x->width, &span.hidden_out[row * x->width]);
    }
  });
}

}  // namespace tt::ops
