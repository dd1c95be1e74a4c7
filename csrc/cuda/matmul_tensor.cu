// Rows of integers against one panel, on the tensor cores. The sums of a group are exact, so they
// are those of any other kernel.
//
// Four warps share the panel, and each takes `Tiles` tiles of 8 rows. The weights are the
// instruction's A and the rows its B, so lane 4g + t ends with the sums of outputs g, g + 8, g + 16
// and g + 24 for rows 2t and 2t + 1 of each tile.
#include "cuda/matmul.h"

namespace tt {
namespace {

constexpr int kTensorThreads = 4 * kWarp, kTileHeight = 8;

TT_INLINE int own_quad() { return thread_index() % 4; }
// For `half` of the panel, as multiply_tiles counts a[i].
TT_INLINE int own_output(int half, int i) { return 16 * half + 8 * i + thread_index() % kWarp / 4; }

// A lane's share of the sums, for each form of row. read() takes a group of a tile's rows, and
// add() that group of a chunk's weights.
template <class Codec, class Group, int Tiles>
struct TensorSums;

template <class Codec, int Tiles>
struct TensorSums<Codec, ByteGroup, Tiles> {
  struct Inputs {
    Vector<uint32_t, 2> bytes;
    ByteScales scales[2];
  };
  float sums[Tiles][2][4] = {};

  TT_INLINE static Inputs read(const ByteGroup* rows) {
    return {rows[thread_index() % kWarp / 4].quads[own_quad()],
            {rows[2 * own_quad()].scales, rows[2 * own_quad() + 1].scales}};
  }

  TT_INLINE void add(const Chunk& chunk, int group, const Inputs (&x)[Tiles]) {
    // A sum that starts at these bits ends as the float kRounder + sum, with no conversion.
    const uint32_t start = to_bits(kRounder);
    TT_UNROLL for (int half = 0; half < 2; half++) {
      uint32_t dots[Tiles][4];
      TT_UNROLL for (int step = 0; step < 2; step++) {
        uint32_t codes[2];
        typename Codec::Scale scales[2];
        TT_UNROLL for (int i = 0; i < 2; i++) {
          const int at = 2 * group + step, output = own_output(half, i);
          codes[i] =
              Codec::codes(Codec::load_quad(chunk, at, own_quad(), output), step, own_quad());
          scales[i] = Codec::scale_of(Codec::load_scale(chunk, at, output));
        }
        TT_UNROLL for (int n = 0; n < Tiles; n++) {
          TT_UNROLL for (int c = 0; c < 4; c++) {
            if (step % Codec::kScaleSteps == 0) dots[n][c] = start;
          }
          multiply_tiles<false, true>(codes, x[n].bytes.at[step], dots[n]);
          if ((step + 1) % Codec::kScaleSteps) continue;
          TT_UNROLL for (int c = 0; c < 4; c++) {
            sums[n][half][c] =
                add_byte_products<Codec>(sums[n][half][c], from_bits(dots[n][c]) - kRounder,
                                         scales[c / 2], x[n].scales[c % 2], step);
          }
        }
      }
    }
  }

  TT_INLINE float result(int n, int half, int c, const Operand&, int, const char*) const {
    return sums[n][half][c];
  }
};

template <class Codec, int Tiles>
struct TensorSums<Codec, Int16Group, Tiles> {
  using Inputs = Int16Quads;
  uint32_t high[Tiles][2][4] = {}, middle[Tiles][2][4] = {}, low[Tiles][2][4] = {};

  TT_INLINE static Inputs read(const Int16Group* rows) {
    return rows[thread_index() % kWarp / 4].quads[own_quad()];
  }

  TT_INLINE void add(const Chunk& chunk, int group, const Inputs (&x)[Tiles]) {
    TT_UNROLL for (int half = 0; half < 2; half++) {
      TT_UNROLL for (int step = 0; step < 2; step++) {
        uint32_t highs[2], lows[2];
        TT_UNROLL for (int i = 0; i < 2; i++) {
          const int at = 2 * group + step, output = own_output(half, i);
          const Int16Bytes weights =
              Codec::int16s(Codec::load_quad(chunk, at, own_quad(), output),
                            Codec::scale_of(Codec::load_scale(chunk, at, output)));
          highs[i] = weights.high, lows[i] = weights.low;
        }
        TT_UNROLL for (int n = 0; n < Tiles; n++) {
          multiply_tiles<true, true>(highs, x[n].high[step], high[n][half]);
          multiply_tiles<true, false>(highs, x[n].low[step], middle[n][half]);
          multiply_tiles<false, false>(lows, x[n].low[step], low[n][half]);
          multiply_tiles<false, true>(lows, x[n].high[step], middle[n][half]);
        }
      }
    }
  }

  TT_INLINE float result(int n, int half, int c, const Operand& x, int row,
                         const char* panel) const {
    return join_int16_sums(high[n][half][c], middle[n][half][c], low[n][half][c], panel,
                           own_output(half, c / 2), x.scales[row]);
  }
};

template <class Codec, class Group, int Rows, int MostStages>
TT_INLINE void matmul_tensor(const MatmulArgs& a) {
  constexpr int kWarpRows = Rows * kWarp / kTensorThreads, kTiles = kWarpRows / kTileHeight;
  constexpr int kChunkGroups = Codec::kChunk / kQuantGroup;
  using Sums = TensorSums<Codec, Group, kTiles>;
  using Stage = StagedWeights<Codec>;
  using Stages = Ring<Stage, MostStages>;
  TT_SHARED(Stages, ring);
  const int first_row = thread_index() / kWarp * kWarpRows;
  const int last_group = a.shape.inputs / kQuantGroup - 1;

  for_each_tile<Rows>(a, [&](const Tile& tile) {
    const char* panel = tile.panels.data + block_index().x * a.shape.bytes;
    // The rows come straight from the cache, one group early. The operand has room to read past
    // its last row, and the sums of what lies there are dropped.
    typename Sums::Inputs next[kTiles];
    const auto read = [&](int group) {
      const Group* rows = &group_of<Group>(a.x, tile.first_row + first_row, group);
      TT_UNROLL for (int n = 0; n < kTiles; n++) next[n] = Sums::read(rows + n * kTileHeight);
    };
    read(0);

    Sums sums;
    const auto fetch = [&](Stage& stage, int index) {
      stage.template fetch<kTensorThreads>(chunk_of<Codec>(panel, a.shape.inputs, index));
    };
    const auto use = [&](const Stage& stage, int index) {
      if (first_row >= tile.num_rows) return;  // this warp only helps to copy
      const Chunk chunk = {stage.bytes, chunk_of<Codec>(panel, a.shape.inputs, index).inputs};
      TT_UNROLL_BY(1) for (int group = 0; group < chunk.inputs / kQuantGroup; group++) {
        typename Sums::Inputs inputs[kTiles];
        TT_UNROLL for (int n = 0; n < kTiles; n++) inputs[n] = next[n];
        read(least(index * kChunkGroups + group + 1, last_group));
        sums.add(chunk, group, inputs);
      }
    };
    ring.stream(divide_up(a.shape.inputs, Codec::kChunk), fetch, use);

    // Item i is c[i % 4] for half i / 4 % 2 of the panel and tile i / 8.
    const int own_row = laundered(first_row + 2 * own_quad()),
              first_output = laundered(block_index().x * kPanelWidth);
    const auto cell = [=](int i) {
      return Cell{own_row + i / 8 * kTileHeight + i % 2,
                  first_output + own_output(i / 4 % 2, i / 2 % 2)};
    };
    float results[8 * kTiles];
    TT_UNROLL for (int i = 0; i < 8 * kTiles; i++) {
      results[i] = sums.result(i / 8, i / 4 % 2, i % 4, a.x, tile.row(cell(i).row), panel);
    }
    write_sums(a, tile, results, cell);
  });
}

}  // namespace
}  // namespace tt
