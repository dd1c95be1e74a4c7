// Whatever comes from Python is checked before a kernel sees it.
#pragma once

#include <cstddef>
#include <stdexcept>

namespace tt {

// Sizes below this can be added to one another, and multiplied by small factors, as ints.
constexpr int kMaxSize = 1 << 24;

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

inline int checked_size(long long size, const char* otherwise) {
  require(size > 0 && size <= kMaxSize, otherwise);
  return int(size);
}

constexpr int divide_up(int n, int by) { return (n + by - 1) / by; }
constexpr size_t round_up(size_t n, size_t to) { return (n + to - 1) / to * to; }

}  // namespace tt
