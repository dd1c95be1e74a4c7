// Rows of activations.
#pragma once

#include "isa/kernel_set.h"
#include "runtime/checks.h"
#include "runtime/memory.h"

namespace tt {

// Nothing writes past a row's width, so its padding stays zero and a matmul may read whole groups.
// The extra cache line keeps the rows of a tile out of one another's cache sets.
struct Buffer {
  explicit Buffer(int columns) : width(columns), stride(round_up(width, kGroup) + 16) {}

  void reserve(int rows) { storage.reserve(rows * stride); }
  float* row(size_t index) const { return storage.data() + (origin + index) * stride; }

  const int width;
  const size_t stride;
  size_t origin = 0;  // the rows before row(0), while a stage runs on only some of a batch's
  Scratch storage;
};

}  // namespace tt
