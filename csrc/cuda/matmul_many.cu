// Many rows of floats against four panels. Each group of weights is decoded once into shared
// memory, and a thread keeps the sums of 8 outputs for some rows.
#include "cuda/matmul.h"

namespace tt {
namespace {

constexpr int kManyThreads = 256, kManyOutputs = 4 * kPanelWidth;
constexpr int kAcross = 16;  // threads along the outputs, and as many along the rows

using TwoFloats = Vector<float, 2>;

template <int Rows>
struct ManyRowsShared {
  FourFloats weights[kQuantGroup][kManyOutputs / 4];
  // Every other thread down the tile has its quads swapped in twos, so that a warp's two threads'
  // rows lie in different banks.
  TwoFloats rows[2][Rows][kQuantGroup / 2];  // this group's, and the next one's on its way
};

// The sums pass through shared memory, two rows of each thread at a time, so that a warp writes
// neighbouring outputs.
template <int Rows>
TT_INLINE void write_tile(const MatmulArgs& a, const Tile& tile, ManyRowsShared<Rows>& shared,
                          const float (&sums)[Rows / kAcross][2][4]) {
  constexpr int kOwnRows = Rows / kAcross;
  TT_UNROLL for (int first = 0; first < kOwnRows; first += 2) {
    const unsigned thread = laundered(thread_index());
    TT_UNROLL for (int i = 0; i < 4; i++) {
      const float (&four)[4] = sums[first + i / 2][i % 2];
      shared.weights[thread / kAcross * 2 + i / 2][i % 2 * kAcross + thread % kAcross] = {
          four[0], four[1], four[2], four[3]};
    }
    sync_block();
    const int column = thread % kManyOutputs, second = thread / kManyOutputs;
    float values[kAcross];
    TT_UNROLL for (int i = 0; i < kAcross; i++) values[i] =
        shared.weights[2 * i + second][column / 4].at[column % 4];
    write_sums(a, tile, values, [=](int i) {
      return Cell{i * kOwnRows + first + second, block_index().x * kManyOutputs + column};
    });
    sync_block();
  }
}

template <class Codec, int Rows>
TT_INLINE void matmul_many(const MatmulArgs& a) {
  constexpr int kOwnRows = Rows / kAcross, kChunkGroups = Codec::kChunk / kQuantGroup;
  TT_SHARED(ManyRowsShared<Rows>, shared);
  const int thread = thread_index(), first_output = block_index().x * kManyOutputs;
  const int across = thread % kAcross, down = thread / kAcross;
  // A thread decodes one step of one output.
  const int column = thread % kManyOutputs, step = thread / kManyOutputs;
  const int num_groups = a.shape.inputs / kQuantGroup;

  for_each_tile<Rows>(a, [&](const Tile& tile) {
    StoredStep<Codec> stored;
    const auto fetch = [&](int group) {
      // Addresses are worked out anew, to save registers. Outputs past the end repeat the last.
      const unsigned own = laundered(thread);
      const unsigned output = least(first_output + own % kManyOutputs, a.shape.outputs - 1);
      const char* panel = tile.panels.data + output / kPanelWidth * a.shape.bytes;
      stored.read(chunk_of<Codec>(panel, a.shape.inputs, group / kChunkGroups),
                  group % kChunkGroups * 2 + own / kManyOutputs, output % kPanelWidth);
      TT_UNROLL for (int first = 0; first < Rows; first += kManyThreads / kQuads) {
        const int row = first + own / kQuads;
        const int quad = own % kQuads;
        copy_async(&shared.rows[group % 2][row][2 * (quad ^ row / kOwnRows % 2)],
                   &group_of<FourFloats>(a.x, tile.row(row), group) + quad, 0);
      }
      commit_copies();
    };

    const bool has_rows = down * kOwnRows < tile.num_rows;
    float sums[kOwnRows][2][4] = {};
    fetch(0);
    TT_UNROLL_BY(1) for (int group = 0; group < num_groups; group++) {
      const auto scale = Codec::scale_of(stored.scale);
      TT_UNROLL for (int q = 0; q < 4; q++) {
        const FourFloats weights = Codec::floats(stored.quads[q], step, q, scale);
        TT_UNROLL for (int i = 0; i < 4; i++) {
          shared.weights[step * kStep + 4 * q + i][column / 4].at[column % 4] = weights.at[i];
        }
      }
      wait_for_copies<0>(), sync_block();
      if (group + 1 < num_groups) fetch(group + 1);

      // Inputs go a pair at a time, since more would not fit in registers beside the sums.
      TT_UNROLL_BY(1) for (int pair = 0; pair < kQuantGroup / 2 && has_rows; pair++) {
        TwoFloats inputs[kOwnRows];
        TT_UNROLL for (int r = 0; r < kOwnRows; r++) {
          inputs[r] = shared.rows[group % 2][down * kOwnRows + r][pair ^ down % 2 * 2];
        }
        TT_UNROLL for (int i = 0; i < 2; i++) {
          TT_UNROLL for (int half = 0; half < 2; half++) {
            const FourFloats weights = shared.weights[2 * pair + i][half * kAcross + across];
            TT_UNROLL for (int r = 0; r < kOwnRows; r++) {
              TT_UNROLL for (int c = 0; c < 4; c++) {
                sums[r][half][c] = fused(weights.at[c], inputs[r].at[i], sums[r][half][c]);
              }
            }
          }
        }
      }
      sync_block();
    }

    write_tile<Rows>(a, tile, shared, sums);
  });
}

}  // namespace
}  // namespace tt
