// The paged store of keys, values and final hidden states.
#pragma once

#include "isa/kernel_set.h"
#include "runtime/memory.h"

namespace tt {

// A block is [layer][head] as kernel_set.h lays a head out, then [kBlock][hidden_size]. Blocks are
// contiguous, so memory is committed one block at a time.
struct Cache {
  Cache(Input input, int layers, int heads, int head_size, int hidden);

  void allocate(int blocks);

  float* block(size_t index) const { return storage.data() + index * block_stride; }
  float* head(int index, int layer, int kv_head) const {
    return block(index) + (size_t(layer) * num_heads + kv_head) * layout.stride;
  }
  float* hidden(int slot) const {
    return block(slot / kBlock) + hidden_offset + size_t(slot % kBlock) * hidden_size;
  }

  // May overwrite `key` and `value`.
  void store(const KernelSet& set, int slot, int layer, int kv_head, float* key,
             float* value) const;

  // Part `layer` of the copy, where num_layers stands for the hidden states. Heads are copied
  // whole, since their rows are interleaved; those past `rows` are written before they are seen.
  void copy(int source, int target, int rows, int layer) const;

  const int num_layers, num_heads, hidden_size;
  const HeadLayout layout;
  const size_t hidden_offset, block_stride;
  int num_blocks = 0;
  Scratch storage;
};

}  // namespace tt
