// One task of a matmul: the sums of its panels, and then what turns them into outputs.
#pragma once

#include "common/functions.h"
#include "matmul_bytes.h"
#include "matmul_words.h"

namespace tt {
namespace {

constexpr size_t kScratchFloats = kChunkWords * kPanelWidth + 3 * kSumsFloats;

// Replaces each vector of sums by function(sum, row, column). Each step of the epilogue is a loop
// of its own, so that its vectors overlap in the pipeline.
template <class Function>
TT_INLINE void change_sums(float* sums, int rows, Function function) {
  for (int r = 0; r < rows; r++, sums += kPanelWidth) {
    for (int c = 0; c < kPanelWidth; c += kLanes) store(sums + c, function(load(sums + c), r, c));
  }
}

// Nearly every panel is full, and gets code that knows it.
template <class Body>
TT_INLINE void with_width(int width, Body body) {
  width == kPanelWidth ? body(kPanelWidth) : body(width);
}

void sum_panel(const MatmulJob& job, const MatmulTask& task, const Panel& panel, float* chunk,
               float* sums, Destination& out) {
  const int first = task.first_row, rows = task.num_rows;
  if (takes_bytes(panel.input)) {
    return with_codes<Codes::kFp4Table>(panel.layout.codes, [&]<Codes C>() {
      const auto multiply =
          panel.input == Input::kInt8Fused ? multiply_groups<C, true> : multiply_groups<C, false>;
      multiply(panel, task.groups, rows, sums, out);
    });
  }
  const bool narrow = panel.input != Input::kFloat;
  const size_t stride = narrow ? job.narrow_stride : job.x_stride;
  const float* x = (narrow ? job.narrow_x : job.x) + first * stride;
  with_codec(panel, [&]<class Codec>() {
    with_input(panel.input, [&]<Input I>() {
      if constexpr (Codec::takes(I))
        multiply_words<Codec, I>(panel, x, rows, job.in_segments, chunk, sums, out);
    });
  });
  if (is_integer(panel.input)) {
    change_sums(sums, rows, [&](Floats sum, int r, int c) {
      return to_floats((Words)sum) * load(panel.data + 4 * c) * job.row_scales[first + r];
    });
  }
}

// `column` counts the up's outputs after the gate's.
void add_biases(const MatmulJob& job, const MatmulTask& task, int column, float* sums) {
  auto add = [&](const float* terms, float* to, int rows) {
    Floats line[kPanelVectors];
    for (int c = 0; c < kPanelWidth; c += kLanes) {
      line[c / kLanes] = load_some(terms + column + c, task.width - c);
    }
    change_sums(to, rows, [&](Floats sum, int, int c) { return sum + line[c / kLanes]; });
  };
  if (task.bias) add(task.bias, sums, task.num_rows);
  for (int r = 0; job.addends && r < task.num_rows; r++) {
    if (const float* terms = job.addends[task.first_row + r]) add(terms, sums + r * kPanelWidth, 1);
  }
}

void multiply(const MatmulJob& job, const MatmulTask& task, float* scratch) {
  float *sums = scratch + kChunkWords * kPanelWidth + kSumsFloats, *ups = sums + kSumsFloats;
  const int rows = task.num_rows;
  float* const out = job.out + task.first_row * job.out_stride + task.column;
  Destination destination = {out, job.out_stride, rows};
  for (int up = 0; up <= job.gated; up++) {
    sum_panel(job, task, task.panels[up], scratch, up ? ups : sums, destination);
    add_biases(job, task, up * job.outputs + task.column, up ? ups : sums);
  }

  if (job.activation == Activation::kClampedSwiglu) {
    const Floats limit = splat(job.limit);
    change_sums(sums, rows, [=](Floats gate, int, int) { return clamped_gate(gate, limit); });
    change_sums(ups, rows, [=](Floats up, int, int) { return clamped_up(up, limit); });
  } else if (const Activation activation = job.activation; activation != Activation::kNone) {
    change_sums(sums, rows, [=](Floats sum, int, int) { return activate(activation, sum); });
  }
  const bool gated = job.gated, accumulate = job.accumulate;
  const size_t stride = job.out_stride;
  with_width(task.width, [&](int width) TT_LAMBDA {
    for (int r = 0; r < rows; r++) {
      float* to = out + r * stride;
      for (int c = 0; c < width; c += kLanes) {
        Floats value = load(sums + r * kPanelWidth + c);
        if (gated) value *= load(ups + r * kPanelWidth + c);
        if (accumulate) value += load_some(to + c, width - c);
        store_some(to + c, value, width - c);
      }
    }
  });
}

}  // namespace
}  // namespace tt
