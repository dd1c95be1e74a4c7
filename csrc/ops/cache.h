// What a model keeps between steps. truetoken/batch.py describes the stores.
#pragma once

#include <array>

#include "batch.h"
#include "isa/kernel_set.h"
#include "runtime/memory.h"

namespace tt {

// An array of equal pages. Each layer claims its floats in a page before any page exists.
// The cache on disk stores those floats as they are. So their layout is the same for every
// instruction set, and a change to it needs a new FORMAT_VERSION in engine/cache/disk/names.py.
class Pages {
 public:
  // Returns their offset in each page.
  size_t claim(size_t num_floats);
  void allocate(int count);
  // Gives the pages' memory back to the system.
  void discard(const Ids& pages) const;

  size_t used() const { return used_; }
  // An odd number of 4 KiB spreads one head's blocks over all of the CPU's cache sets.
  size_t stride() const { return used_ ? ((used_ + 1023) / 1024 | 1) * 1024 : 0; }
  float* at(size_t page, size_t offset) const { return storage_.data() + page * stride() + offset; }
  bool has(int page) const { return page >= 0 && page < count_; }

 private:
  size_t used_ = 0;
  int count_ = 0;
  Scratch storage_;
};

using Cache = std::array<Pages, kNumStores>;

HeadLayout lay_out_head(Input input, int size);

// One attention layer's keys and values: in each block, its heads as common/heads.h lays them out.
struct KvLayer {
  // A `window` of 0 sees every position.
  KvLayer(Cache& cache, Input input, int num_heads, int head_size, int window);

  // May overwrite `key` and `value`.
  void write(const KernelSet& set, int slot, int head, float* key, float* value) const;

  const int num_heads, window;
  const HeadLayout layout;
  const Store store;
  Pages& pages;
  const size_t offset;
};

}  // namespace tt
