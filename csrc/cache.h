// The paged store of keys, values and final hidden states.
#pragma once

#include <algorithm>
#include <cstring>

#include "checks.h"
#include "kernel_set.h"
#include "memory.h"

namespace tt {

// A block is [layer][head] as kernel_set.h lays a head out, then [kBlock][hidden_size]. Blocks are
// contiguous, so memory is committed one block at a time.
struct Cache {
  Cache(int layers, int heads, int size, int hidden)
      : num_layers(checked_size(layers, "the layer count is out of range")),
        num_heads(checked_size(heads, "the head count is out of range")),
        head_size(checked_size(size, "the head size is out of range")),
        hidden_size(checked_size(hidden, "the hidden size is out of range")),
        padded_size(round_up(head_size, 16)),
        head_stride(size_t(head_size + padded_size) * kBlock),
        hidden_offset(head_stride * checked_size(int64_t(layers) * heads, "too many heads")),
        // An odd number of pages spreads one head's blocks over all of the CPU's cache sets.
        block_stride((round_up(hidden_offset + size_t(kBlock) * hidden_size, 1024) / 1024 | 1) *
                     1024) {
    checked_size(int64_t(heads) * size, "the heads are too wide");
  }

  void allocate(int blocks) {
    checked_size(blocks, "the block count is out of range");
    require(block_stride < (size_t(1) << 46) / blocks, "the cache is too large");
    storage.reserve(blocks * block_stride);
    num_blocks = blocks;
  }

  float* block(size_t index) const { return storage.data() + index * block_stride; }
  float* head(int index, int layer, int kv_head) const {
    return block(index) + (size_t(layer) * num_heads + kv_head) * head_stride;
  }
  float* hidden(int slot) const {
    return block(slot / kBlock) + hidden_offset + size_t(slot % kBlock) * hidden_size;
  }

  void store(int slot, int layer, int kv_head, const float* key, const float* value) const {
    float* to = head(slot / kBlock, layer, kv_head);
    const int row = slot % kBlock;
    for (int d = 0; d < head_size; d++) to[d * kBlock + row] = key[d];
    to += head_size * kBlock + row * 16;
    int d = 0;
    for (; d + 16 <= head_size; d += 16)
      std::memcpy(to + d * kBlock, value + d, 16 * sizeof(float));
    if (d < head_size) std::copy(value + d, value + head_size, to + d * kBlock);
  }

  // Part `layer` of the copy, where num_layers stands for the hidden states. Keys are copied whole,
  // since their rows are interleaved; those past `rows` are written again before they are seen.
  void copy(int source, int target, int rows, int layer) const {
    if (layer == num_layers) {
      std::copy_n(hidden(source * kBlock), size_t(rows) * hidden_size, hidden(target * kBlock));
      return;
    }
    for (int h = 0; h < num_heads; h++) {
      const float* from = head(source, layer, h);
      float* to = head(target, layer, h);
      std::copy_n(from, head_size * kBlock, to);
      for (size_t at = head_size * kBlock; at < head_stride; at += 16 * kBlock) {
        std::copy_n(from + at, rows * 16, to + at);
      }
    }
  }

  const int num_layers, num_heads, head_size, hidden_size, padded_size;
  const size_t head_stride, hidden_offset, block_stride;
  int num_blocks = 0;
  Scratch storage;
};

}  // namespace tt
