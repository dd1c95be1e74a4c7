// Looks a row up in a packed table.
#include "cuda/codecs.h"

namespace tt {
namespace {

// A thread takes a quad. A row that is not among these panels is left to another launch.
template <class Codec>
TT_INLINE void embed(const EmbedArgs& a) {
  const RowInfo row = a.rows[block_index().x];
  const int index = (a.by_position ? row.position : row.token) - a.first_output;
  const int first = 4 * own_column();
  if (index < 0 || index >= a.shape.outputs || first >= a.width) return;

  const char* panel = a.panels + index / kPanelWidth * a.shape.bytes;
  const Chunk chunk = chunk_of<Codec>(panel, a.shape.inputs, first / Codec::kChunk);
  const int output = index % kPanelWidth, step = first % Codec::kChunk / kStep,
            quad = first / 4 % 4;
  const auto stored = Codec::load_quad(chunk, step, quad, output);
  const auto scale = Codec::scale_of(Codec::load_scale(chunk, step, output));
  TT_UNROLL for (int i = 0; i < 4; i++) {
    float weight;
    if constexpr (Codec::kHeaderBytes > 0) {
      weight = load<float>(panel + 4 * output) * float(Codec::int16s(stored, scale).at(i));
    } else {
      weight = Codec::floats(stored, step, quad, scale).at[i];
    }
    if (first + i < a.width) write(own_row(a.out)[first + i], weight * a.scale, a.by_position);
  }
}

}  // namespace
}  // namespace tt
