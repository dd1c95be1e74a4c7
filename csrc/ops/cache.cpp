#include "ops/cache.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "runtime/checks.h"

namespace tt {
namespace {

// Copies bits, which need not be those of the pointers' type.
template <class T>
void scatter(const T* from, int count, T* to, int stride) {
  for (int i = 0; i < count; i++) std::memcpy(to + i * stride, from + i, sizeof(T));
}

}  // namespace

HeadLayout lay_out_head(Input input, int size) {
  const int per_word = input == Input::kFloat ? 1 : 2;
  const int padded_size = round_up(size, 16), key_lines = divide_up(size, per_word);
  const size_t scales = size_t(key_lines + padded_size / per_word) * kBlock;
  return {input, size, padded_size, key_lines, scales, scales + (per_word - 1) * 2 * kBlock};
}

size_t Pages::claim(size_t num_floats) {
  require(count_ == 0, "the cache is already allocated");
  require(num_floats < (size_t(1) << 40) - used_, "a page of the cache is too large");
  return std::exchange(used_, used_ + round_up(num_floats, 16));
}

void Pages::allocate(int count) {
  if (used_ == 0) return;
  checked_size(count, "the page count is out of range");
  require(stride() < (size_t(1) << 46) / count, "the cache is too large");
  storage_.reserve(count * stride());
  count_ = count;
}

void Pages::discard(const Ids& pages) const {
  const uintptr_t unit = sysconf(_SC_PAGESIZE);
  for (int page : pages) {
    require(has(page), "no such page");
    const uintptr_t first = round_up(uintptr_t(at(page, 0)), unit);
    const uintptr_t end = uintptr_t(at(page + 1, 0)) / unit * unit;
    if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
  }
}

KvLayer::KvLayer(Cache& cache, Input input, int heads, int head_size, int window)
    : num_heads(heads),
      window(window),
      layout(lay_out_head(input, head_size)),
      store(window > 0 ? kWindowBlocks : kBlocks),
      pages(cache[store]),
      offset(pages.claim(heads * layout.stride)) {}

void KvLayer::write(const KernelSet& set, int slot, int head, float* key, float* value) const {
  const int size = layout.size, row = slot % kBlock;
  float* keys = pages.at(slot / kBlock, offset + head * layout.stride);
  float* values = keys + layout.key_lines * kBlock;
  if (layout.input == Input::kFloat) {
    float* to = values + row * 16;
    int d = 0;
    for (; d + 16 <= size; d += 16) scatter(value + d, 16, to + d * kBlock, 1);
    scatter(value + d, size - d, to + d * kBlock, 1);
  } else {
    keys[layout.scales + row] = set.to_int16(key, size, kIntLength, key);
    keys[layout.scales + kBlock + row] = set.to_int16(value, size, kValueLength, value);
    // Another thread may be writing the other half of each word.
    int16_t* to = reinterpret_cast<int16_t*>(values + row / 2 * 16) + row % 2;
    const int16_t* from = reinterpret_cast<int16_t*>(value);
    for (int d = 0; d < size; d += 16)
      scatter(from + d, std::min(16, size - d), to + d * kBlock, 2);
  }
  scatter(key, layout.key_lines, keys + row, kBlock);
}

}  // namespace tt
