// A few rows against one panel. A block is one warp, with a lane for each output.
#include "cuda/matmul.h"

namespace tt {
namespace {

// One row's sum for one output, for each form of row. add() takes a step's weights.
template <class Codec, class Group>
struct Sum;

template <class Codec>
struct Sum<Codec, FloatGroup> {
  float value = 0;

  TT_INLINE void add(const StoredStep<Codec>& w, const FloatGroup& x, int step) {
    const auto scale = Codec::scale_of(w.scale);
    TT_UNROLL for (int q = 0; q < 4; q++) {
      const FourFloats weights = Codec::floats(w.quads[q], step, q, scale),
                       inputs = x.quads[step][q];
      TT_UNROLL for (int i = 0; i < 4; i++) value = fused(weights.at[i], inputs.at[i], value);
    }
  }
  TT_INLINE float result(const Operand&, int, const char*) const { return value; }
};

template <class Codec>
struct Sum<Codec, ByteGroup> {
  float value = 0;
  uint32_t dot = 0;

  TT_INLINE void add(const StoredStep<Codec>& w, const ByteGroup& x, int step) {
    if (step % Codec::kScaleSteps == 0) dot = 0;
    TT_UNROLL for (int q = 0; q < 4; q++) {
      dot = dot_bytes<false, true>(Codec::codes(w.quads[q], step, q), x.quads[q].at[step], dot);
    }
    if ((step + 1) % Codec::kScaleSteps) return;
    value = add_byte_products<Codec>(value, int32_t(dot), Codec::scale_of(w.scale), x.scales, step);
  }
  TT_INLINE float result(const Operand&, int, const char*) const { return value; }
};

template <class Codec>
struct Sum<Codec, Int16Group> {
  uint32_t high = 0, middle = 0, low = 0;

  TT_INLINE void add(const StoredStep<Codec>& w, const Int16Group& x, int step) {
    TT_UNROLL for (int q = 0; q < 4; q++) {
      const Int16Bytes weights = Codec::int16s(w.quads[q], Codec::scale_of(w.scale));
      const Int16Quads inputs = x.quads[q];
      high = dot_bytes<true, true>(weights.high, inputs.high[step], high);
      middle = dot_bytes<true, false>(weights.high, inputs.low[step], middle);
      middle = dot_bytes<false, true>(weights.low, inputs.high[step], middle);
      low = dot_bytes<false, false>(weights.low, inputs.low[step], low);
    }
  }
  TT_INLINE float result(const Operand& x, int row, const char* panel) const {
    return join_int16_sums(high, middle, low, panel, thread_index(), x.scales[row]);
  }
};

template <class Codec, class Group, int Rows>
struct FewRowsStage {
  static constexpr int kGroups = Codec::kChunk / kQuantGroup, kPieces = sizeof(Group) / 16;
  StagedWeights<Codec> weights;
  Group rows[Rows][kGroups];

  TT_INLINE void fetch(const Chunk& chunk, int index, const Operand& x, const Tile& tile) {
    weights.template fetch<kWarp>(chunk);
    TT_UNROLL for (int first = 0; first < kGroups * kPieces; first += kWarp) {
      const int group = (first + thread_index()) / kPieces;
      const int at = (first + thread_index()) % kPieces * 16;
      if (group * kQuantGroup >= chunk.inputs) continue;
      TT_UNROLL for (int r = 0; r < Rows; r++) {
        copy_async(&rows[r][group], &group_of<Group>(x, tile.row(r), index * kGroups + group), at);
      }
    }
  }
};

template <class Codec, class Group, int Rows, int MostStages>
TT_INLINE void matmul_few(const MatmulArgs& a) {
  using Stage = FewRowsStage<Codec, Group, Rows>;
  using Stages = Ring<Stage, MostStages>;
  TT_SHARED(Stages, ring);
  const int lane = thread_index();
  for_each_tile<Rows>(a, [&](const Tile& tile) {
    const char* panel = tile.panels.data + block_index().x * a.shape.bytes;
    Sum<Codec, Group> sums[Rows];
    const auto fetch = [&](Stage& stage, int index) {
      stage.fetch(chunk_of<Codec>(panel, a.shape.inputs, index), index, a.x, tile);
    };
    const auto use = [&](const Stage& stage, int index) {
      const Chunk chunk = {stage.weights.bytes,
                           chunk_of<Codec>(panel, a.shape.inputs, index).inputs};
      const int num_groups = chunk.inputs / kQuantGroup;
      // No other warp may be there to hide a load, so each group is read one turn early.
      StoredStep<Codec> next[2];
      const auto read = [&](int group) {
        TT_UNROLL for (int step = 0; step < 2; step++) next[step].read(chunk, 2 * group + step,
                                                                       lane);
      };
      read(0);
      TT_UNROLL_BY(1) for (int group = 0; group < num_groups; group++) {
        const StoredStep<Codec> weights[2] = {next[0], next[1]};
        read(least(group + 1, num_groups - 1)), keep_loads_here();
        TT_UNROLL for (int step = 0; step < 2; step++) {
          TT_UNROLL for (int r = 0; r < Rows; r++) sums[r].add(weights[step], stage.rows[r][group],
                                                               step);
        }
      }
    };
    ring.stream(divide_up(a.shape.inputs, Codec::kChunk), fetch, use);
    float results[Rows];
    TT_UNROLL for (int r = 0; r < Rows; r++) results[r] = sums[r].result(a.x, tile.row(r), panel);
    write_sums(a, tile, results,
               [=](int r) { return Cell{r, block_index().x * kPanelWidth + lane}; });
  });
}

}  // namespace
}  // namespace tt
