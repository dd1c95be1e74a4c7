// How much a matrix computes.
#pragma once

#include <array>

#include "common/numbers.h"

namespace tt {

// Multiply-adds for one row, by the kind of input that they take.
struct ProductCounts : std::array<size_t, kNumInputs> {
  size_t& of(Input input) { return (*this)[size_t(input)]; }
  size_t of(Input input) const { return (*this)[size_t(input)]; }
  bool has_bytes() const { return of(Input::kInt8) || of(Input::kInt8Fused); }
  void add(const ProductCounts& other) {
    for (size_t i = 0; i < size(); i++) (*this)[i] += other[i];
  }
};

}  // namespace tt
