#include "operand.h"

#include <algorithm>

namespace tt {
namespace {

constexpr int kRowsPerTask = 8;

// Copies one row's words to their places among its block's, as MatmulJob describes them.
void place_row(const float* row, int words, int chunk_words, const Product& block, int index,
               float* all, size_t stride) {
  float* to = all + block.first_row * stride + size_t(index - block.first_row) * chunk_words;
  for (int first = 0; first < words; first += chunk_words, to += block.num_rows * chunk_words) {
    std::copy_n(row + first, std::min(chunk_words, words - first), to);
  }
}

}  // namespace

void prepare_rows(Kernels& kernels, const Operand& operand, std::span<const Product> blocks,
                  const ProductCounts& counts, MatmulJob& job) {
  const MatmulSet& set = *kernels.set.matmul;
  const int rows = blocks.back().first_row + blocks.back().num_rows;
  const int n = round_up(operand.x.width, kGroup), chunk = set.chunk_words;
  const bool to_floats = counts.of(Input::kFloat) && (rows > 1 || operand.sources);
  const bool to_bf16 = counts.of(Input::kBf16Pairs), to_bytes = counts.has_bytes();
  const bool to_int16 = counts.of(Input::kInt16) || counts.of(Input::kInt16Fused);

  const size_t stride = to_floats ? round_up(n, chunk) : 0;
  const size_t narrow_stride = to_bf16 || to_int16 ? round_up(n / 2, chunk) : 0;
  job.groups_per_row = to_bytes ? n / kQuantGroup : 0;
  const size_t group_floats = job.groups_per_row * sizeof(InputGroup) / sizeof(float);
  float* floats = kernels.matmul_rows.reserve(rows * (stride + narrow_stride + group_floats + 1));
  float* narrow = floats + rows * stride;
  auto* groups = reinterpret_cast<InputGroup*>(narrow + rows * narrow_stride);
  float* scales = narrow + rows * (narrow_stride + group_floats);
  float* scratch = kernels.matmul_scratch.reserve(narrow_stride * kernels.pool.size());

  // Rows that have one source share its bytes.
  int num_sources = 0;
  for (int r = 0; r < rows && to_bytes; r++) {
    num_sources = std::max(num_sources, operand.source_of(r) + 1);
  }
  const int count = to_floats || narrow_stride || !to_bytes ? rows : num_sources;
  kernels.pool.for_each(divide_up(count, kRowsPerTask), [&](int task, int thread) {
    const int first = task * kRowsPerTask, end = std::min(count, first + kRowsPerTask);
    auto block = std::ranges::upper_bound(blocks, first, {}, &Product::first_row) - 1;
    for (int r = first; r < end; r++) {
      if (r == block->first_row + block->num_rows) block++;
      if (operand.write_row) (*operand.write_row)(r);
      const float* row = operand.x.row(operand.source_of(r));
      float* narrowed = scratch + thread * narrow_stride;
      if (to_floats) place_row(row, n, chunk, *block, r, floats, stride);
      if (to_bf16) set.to_bf16_pairs(row, n, narrowed);
      if (to_int16) scales[r] = kernels.set.to_int16(row, n, kIntLength, narrowed);
      if (narrow_stride) place_row(narrowed, n / 2, chunk, *block, r, narrow, narrow_stride);
      if (r < num_sources)
        set.to_input_groups(operand.x.row(r), n, groups + r * job.groups_per_row);
    }
  });
  job.x = to_floats ? floats : operand.x.row(0), job.x_stride = stride;
  job.narrow_x = narrow, job.narrow_stride = narrow_stride;
  job.row_scales = scales, job.groups = groups;
}

void gather_groups(const MatmulJob& job, const Operand& operand, const Product& block,
                   InputGroup* to) {
  for (int r = 0; r < block.num_rows; r++) {
    const InputGroup* from =
        job.groups + operand.source_of(block.first_row + r) * job.groups_per_row;
    for (size_t g = 0; g < job.groups_per_row; g++) to[g * block.num_rows + r] = from[g];
  }
}

}  // namespace tt
