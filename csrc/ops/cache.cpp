#include "ops/cache.h"

#include <algorithm>
#include <cstring>

#include "runtime/checks.h"

namespace tt {
namespace {

HeadLayout lay_out_head(Input input, int size) {
  const int per_word = input == Input::kFloat ? 1 : 2;
  const int padded_size = round_up(size, 16), key_lines = divide_up(size, per_word);
  const size_t scales = size_t(key_lines + padded_size / per_word) * kBlock;
  return {input, size, padded_size, key_lines, scales, scales + (per_word - 1) * 2 * kBlock};
}

// Copies bits, which need not be those of the pointers' type.
template <class T>
void scatter(const T* from, int count, T* to, int stride) {
  for (int i = 0; i < count; i++) std::memcpy(to + i * stride, from + i, sizeof(T));
}

}  // namespace

Cache::Cache(Input input, int layers, int heads, int head_size, int hidden)
    : num_layers(checked_size(layers, "the layer count is out of range")),
      num_heads(checked_size(heads, "the head count is out of range")),
      hidden_size(checked_size(hidden, "the hidden size is out of range")),
      layout(lay_out_head(input, checked_size(head_size, "the head size is out of range"))),
      hidden_offset(layout.stride * checked_size(int64_t(layers) * heads, "too many heads")),
      // An odd number of pages spreads one head's blocks over all of the CPU's cache sets.
      block_stride((round_up(hidden_offset + size_t(kBlock) * hidden_size, 1024) / 1024 | 1) *
                   1024) {
  checked_size(int64_t(heads) * head_size, "the heads are too wide");
}

void Cache::allocate(int blocks) {
  checked_size(blocks, "the block count is out of range");
  require(block_stride < (size_t(1) << 46) / blocks, "the cache is too large");
  storage.reserve(blocks * block_stride);
  num_blocks = blocks;
}

void Cache::store(const KernelSet& set, int slot, int layer, int kv_head, float* key,
                  float* value) const {
  const int size = layout.size, row = slot % kBlock;
  float* keys = head(slot / kBlock, layer, kv_head);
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

void Cache::copy(int source, int target, int rows, int layer) const {
  if (layer == num_layers) {
    std::copy_n(hidden(source * kBlock), size_t(rows) * hidden_size, hidden(target * kBlock));
  } else {
    std::copy_n(head(source, layer, 0), num_heads * layout.stride, head(target, layer, 0));
  }
}

}  // namespace tt
