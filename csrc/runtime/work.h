// How much a model computes and reads, from which the benchmark works out a machine's limits.
#pragma once

#include <array>

#include "isa/numbers.h"

namespace tt {

// Multiply-adds for one row, by the kind of input that they take.
struct ProductCounts : std::array<size_t, kNumInputs> {
  size_t& of(Input input) { return (*this)[size_t(input)]; }
  size_t of(Input input) const { return (*this)[size_t(input)]; }
  bool has_bytes() const { return of(Input::kInt8) || of(Input::kInt8Fused); }
  void add(const ProductCounts& other, size_t times = 1) {
    for (size_t i = 0; i < size(); i++) (*this)[i] += times * other[i];
  }
};

// The work of one row.
struct Work {
  ProductCounts products = {};
  size_t weight_bytes = 0;
  size_t expert_bytes = 0;      // the part of `weight_bytes` that depends on the row
  size_t all_expert_bytes = 0;  // from which a row chooses that part
  // Attention's multiply-adds for each key, in the layers without a window and in those with one.
  size_t products_per_key = 0, products_per_window_key = 0;
};

}  // namespace tt
