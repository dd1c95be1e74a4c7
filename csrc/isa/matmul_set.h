// What each instruction set implements of matmul. As in kernel_set.h, only plain data may live
// here.
#pragma once

#include "numbers.h"

namespace tt {

// A matrix is cut into panels of `MatmulSet::panel` outputs. Inside a panel, inputs run slowest:
//   kF32, kF16   [input][output]
//   kBf16        [input / 2][output] words, with the even input in the high half
//   kInt16       [input / 2][output][2]
//   kInt8        for each group: [output] unsigned multipliers, then [input / 2][output][2] bytes.
//                A byte times its multiplier is a weight of kInt16.
enum class Format { kF32, kF16, kBf16, kInt16, kInt8 };

struct MatmulJob {
  Format format;
  Input input;
  const char* weights;
  size_t panel_bytes;
  int inputs;           // padded to a multiple of 4, or to whole groups
  int outputs;          // not padded
  const float* scales;  // [panels][panel] for integer weights, or null
  const float* bias;    // [panels][panel], or null
  bool gated;           // a panel's first half is the gate of its second
  const float* x;       // rows of 32-bit words, as `input` says
  size_t x_stride;
  const float* row_scales;
  float* out;
  size_t out_stride;
  Activation activation;
  float limit;
  bool accumulate;
};

struct MatmulSet {
  int panel;
  void (*to_bf16_pairs)(const float* x, int n, float* out);
  // With kInt8, `scratch` has room for a panel of kInt16.
  void (*matmul_panel)(const MatmulJob& job, int panel, int first_row, int num_rows,
                       float* scratch);
};

}  // namespace tt
