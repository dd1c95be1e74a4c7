// A tile of sums that stays in registers: a few rows by one panel. Matmul and attention share it.
#pragma once

#include "simd.h"

namespace tt {
namespace {

constexpr int kVectors = kLanes == 8 ? 2 : 4;  // across a tile: AVX2 has half the registers
constexpr int kTileWidth = kLanes * kVectors;

constexpr bool is_integer(Input input) {
  return input == Input::kInt16 || input == Input::kInt16Fused;
}

constexpr bool takes_bytes(Input input) {
  return input == Input::kInt8 || input == Input::kInt8Fused;
}

template <Input I>
TT_INLINE Floats multiply_add(Words a, Words b, Floats sum) {
  if constexpr (I == Input::kFloat) return add_product((Floats)a, (Floats)b, sum);
  if constexpr (I == Input::kBf16Pairs) return fused_bf16_pairs(a, b, sum);
  if constexpr (I == Input::kInt16) return add_int_pairs(a, b, sum);
  return fused_int_pairs(a, b, sum);
}

// Hides where a value came from, so that the compiler derives nothing from it ahead of time.
template <class T>
TT_INLINE void launder(T& value) {
  asm volatile("" : "+r"(value));
}

// A tile's rows, as one pointer that moves and an offset for each row: a load then needs no
// arithmetic of its own.
template <int Rows>
struct RowCursor {
  const float* first;
  size_t offsets[Rows];

  TT_INLINE RowCursor(const float* x, size_t stride) : first(x) {
    TT_UNROLL for (int r = 0; r < Rows; r++) {
      size_t offset = r * stride;
      if (r > 0) launder(offset);
      offsets[r] = offset;
    }
  }
  TT_INLINE const float* row(int r) const { return first + offsets[r]; }
  TT_INLINE void advance() {
    const float* next = first + 1;
    launder(next);
    first = next;
  }
};

// Calls `body` with the number of rows, from 1 to Most, as a template argument.
template <int Most = kTileRows, class Body>
TT_INLINE void with_rows(int rows, Body body) {
  if constexpr (Most > 1) {
    if (rows < Most) return with_rows<Most - 1>(rows, body);
  }
  body.template operator()<Most>();
}

// Calls `body` with the input as a template argument. Only 16 lanes have the two extensions.
template <class Body>
TT_INLINE void with_input(Input input, Body body) {
  if constexpr (kLanes == 16) {
    if (input == Input::kBf16Pairs) return body.template operator()<Input::kBf16Pairs>();
    if (input == Input::kInt16Fused) return body.template operator()<Input::kInt16Fused>();
  }
  if (input == Input::kInt16) return body.template operator()<Input::kInt16>();
  body.template operator()<Input::kFloat>();
}

// One word's share of a tile: sums[r] += x[r] * w. Every output owns a lane and takes its
// inputs in order, so its bits depend on neither the tile's shape nor the width of a vector.
template <Input I, int Rows, int Vectors, class Cursor>
TT_INLINE void add_products(Floats (&sums)[Rows][Vectors], const Words (&w)[Vectors],
                            const Cursor& x) {
  TT_UNROLL for (int r = 0; r < Rows; r++) {
    const Words word = splat_word(x.row(r));
    TT_UNROLL for (int v = 0; v < Vectors; v++) {
      sums[r][v] = multiply_add<I>(w[v], word, sums[r][v]);
    }
  }
}

template <int Rows, int Vectors>
TT_INLINE void store_tile(float* to, size_t stride, const Floats (&sums)[Rows][Vectors]) {
  TT_UNROLL for (int r = 0; r < Rows; r++) {
    TT_UNROLL for (int v = 0; v < Vectors; v++) store(to + r * stride + v * kLanes, sums[r][v]);
  }
}

}  // namespace
}  // namespace tt
