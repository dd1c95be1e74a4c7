// What strips.h multiplies. As in kernel_set.h, only plain data may live here.
#pragma once

#include "matmul_set.h"

namespace tt {

// A thin matrix, as [outputs / kBlock][inputs][kBlock]. The last strip is padded, as is the bias.
struct Strips {
  const char* data;
  Scalar scalar;
  int inputs, outputs;
  const float* bias;  // or null
  float scale;
};

// out = (x @ matrix.T + bias) * scale, for some rows and some columns.
struct StripJob {
  const Strips* matrix;
  int first_column, end_column;  // the first is a multiple of kBlock
  const int* rows;
  int num_rows;
  const float* x;
  size_t x_stride;
  float* out;
  size_t out_stride;
};

}  // namespace tt
