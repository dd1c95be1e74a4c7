// What the matmuls share. A block's x chooses panels, its y an expert, and its z tiles of rows.
//
// No kernel splits a float's sum: each output is one thread's chain over the inputs in order, so
// the choice of kernel and of tile changes no bit.
#pragma once

#include "cuda/codecs.h"

namespace tt {
namespace {

// Some rows, and the panels that they meet.
struct Tile {
  Panels panels;
  int first_row, num_rows;

  // A row past the end repeats the last one, and its sums are dropped.
  TT_INLINE int row(int index) const { return first_row + least(index, num_rows - 1); }
};

// Calls body(tile) for each of the block's tiles.
template <int Rows, class Body>
TT_INLINE void for_each_tile(const MatmulArgs& a, Body body) {
  Tile all = {a.panels, 0, a.num_rows};
  if (a.expert_rows) {
    const ExpertRows chosen = a.expert_rows[block_index().y];
    all = {a.expert_panels[chosen.expert], chosen.first_row, chosen.num_rows};
    if (!all.panels.data) return;
  }
  TT_UNROLL_BY(1)
  for (int first = block_index().z * Rows; first < all.num_rows; first += grid_size().z * Rows) {
    body(Tile{all.panels, all.first_row + first, least(Rows, all.num_rows - first)});
    sync_block();  // before the next tile overwrites shared memory
  }
}

struct Cell {
  int row, output;
};

// Turns sums into outputs, where cell(i) is the place of sums[i] in the tile. All the loads come
// before the stores, which would otherwise make each of them wait.
template <int Count, class CellOf>
TT_INLINE void write_sums(const MatmulArgs& a, const Tile& tile, float (&sums)[Count],
                          CellOf cell) {
  const auto add = [&](const View& terms) {
    TT_UNROLL for (int i = 0; i < Count; i++) {
      sums[i] += row_of(terms, tile.row(cell(i).row))[least(cell(i).output, a.shape.outputs - 1)];
    }
  };
  if (tile.panels.bias) add({const_cast<float*>(tile.panels.bias), 0});
  if (a.addends.data) add(a.addends);
  TT_UNROLL for (int i = 0; i < Count; i++) sums[i] *= a.scale;
  if (a.accumulate) add(a.out);
  TT_UNROLL for (int i = 0; i < Count; i++) {
    const auto [row, output] = cell(i);
    if (row < tile.num_rows && output < a.shape.outputs)
      row_of(a.out, tile.first_row + row)[output] = sums[i];
  }
}

// Adds the products of the inputs that share a scale, where the rows are bytes.
template <class Codec>
TT_INLINE float add_byte_products(float sum, float dot, typename Codec::Scale weights,
                                  const ByteScales& x, int step) {
  sum = fused(weights.offset, Codec::kScaleSteps == 2 ? x.total : x.half_totals[step], sum);
  return fused(dot, weights.scale * x.scale, sum);
}

// Sums of int16 products, from those of their bytes. The whole fits 32 bits, so parts may wrap.
TT_INLINE float join_int16_sums(uint32_t high, uint32_t middle, uint32_t low, const char* panel,
                                int output, float row_scale) {
  const int32_t sum = (high << 16) + (middle << 8) + low;
  return float(sum) * load<float>(panel + 4 * output) * row_scale;
}

// A chunk of one panel in shared memory.
template <class Codec>
struct alignas(16) StagedWeights {
  static constexpr int kBytes = Codec::chunk_bytes(Codec::kChunk);
  char bytes[kBytes];

  template <int Threads>
  TT_INLINE void fetch(const Chunk& chunk) {
    const int own = 16 * thread_index();
    if (chunk.inputs < Codec::kChunk) {
      const int size = Codec::chunk_bytes(chunk.inputs);
      TT_UNROLL_BY(1)
      for (int at = own; at < size; at += 16 * Threads) copy_async(bytes, chunk.data, at);
      return;
    }
    TT_UNROLL for (int first = 0; first < kBytes; first += 16 * Threads) {
      if (first + 16 * Threads <= kBytes || first + own < kBytes)
        copy_async(bytes + own, chunk.data + own, first);
    }
  }
};

// A panel may be a multiprocessor's only work, so several chunks must be on their way at once.
template <class Stage, int MostStages>
struct Ring {
  static constexpr int kFitting = (48 << 10) / sizeof(Stage);
  static constexpr int kStages = kFitting < MostStages ? kFitting : MostStages;
  static_assert(kStages >= 2);
  Stage stages[kStages];

  // fetch(stage, index) starts a chunk's copies, and use(stage, index) follows once they are in.
  template <class Fetch, class Use>
  TT_INLINE void stream(int num_chunks, Fetch fetch, Use use) {
    // A chunk is fetched into the stage of the one before the current, which every thread has left.
    int behind = 0, current = 1;
    TT_UNROLL_BY(1) for (int index = 1 - kStages; index < num_chunks; index++) {
      if (index >= 0) wait_for_copies<kStages - 2>(), sync_block();
      if (index + kStages - 1 < num_chunks) fetch(stages[behind], index + kStages - 1);
      commit_copies();
      if (index >= 0) use(stages[current], index);
      behind = current, current = current + 1 < kStages ? current + 1 : 0;
    }
  }
};

}  // namespace
}  // namespace tt
