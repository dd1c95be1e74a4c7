// The parallel matmul: rounds the rows as the panels need them, and cuts the work into tasks.
#include <algorithm>

#include "matrix.h"

namespace tt {
namespace {

// A task's sums for rows of bytes are read and written for every group, so they must fit the
// nearest cache.
constexpr int kMostByteRows = 48;

bool takes_bytes(const ProductCounts& counts) {
  return counts.of(Input::kInt8) || counts.of(Input::kInt8Fused);
}

void narrow_rows(Kernels& kernels, const ProductCounts& counts, int inputs, MatmulJob& job) {
  constexpr int kRowsPerTask = 8;
  const bool to_bf16 = counts.of(Input::kBf16Pairs), to_bytes = takes_bytes(counts);
  const bool to_int16 = counts.of(Input::kInt16) || counts.of(Input::kInt16Fused);
  if (!to_bf16 && !to_int16 && !to_bytes) return;
  const int rows = job.num_rows, n = round_up(inputs, kGroup);
  const size_t stride = to_bf16 || to_int16 ? n / 2 + 16 : 0;
  const size_t group_floats = to_bytes ? n / kQuantGroup * sizeof(InputGroup) / sizeof(float) : 0;
  float* narrow = kernels.narrowed_rows.reserve(rows * (stride + group_floats + 1));
  auto* groups = reinterpret_cast<InputGroup*>(narrow + rows * stride);
  float* scales = narrow + rows * (stride + group_floats);
  kernels.pool.for_each(divide_up(rows, kRowsPerTask), [&](int task, int) {
    for (int r = task * kRowsPerTask; r < std::min(rows, (task + 1) * kRowsPerTask); r++) {
      const float* row = job.x + r * job.x_stride;
      if (to_bf16) kernels.set.matmul->to_bf16_pairs(row, n, narrow + r * stride);
      if (to_int16) scales[r] = kernels.set.to_int16(row, n, kIntLength, narrow + r * stride);
      if (to_bytes) kernels.set.matmul->to_input_groups(row, n, groups + r, rows);
    }
  });
  job.narrow_x = narrow, job.narrow_stride = stride, job.row_scales = scales, job.groups = groups;
}

}  // namespace

void multiply_grouped(std::span<const Product> products, const Buffer& x, Buffer& out,
                      const Epilogue& epilogue) {
  if (products.empty()) return;
  const Matrix& shape = *products[0].matrix;
  Kernels& kernels = *shape.kernels_;
  MatmulJob job = {};
  job.x = x.row(0), job.x_stride = x.stride;
  job.outputs = shape.outputs_, job.gated = shape.gated_, job.addends = epilogue.addends;
  job.activation = epilogue.activation, job.limit = epilogue.limit;
  job.accumulate = epilogue.accumulate, job.out = out.row(0), job.out_stride = out.stride;
  ProductCounts counts = {};
  int num_columns = 0;
  for (const auto& [matrix, first_row, num_rows] : products) {
    counts.add(matrix->products_);
    num_columns = std::max<int>(num_columns, matrix->columns_.size() - 1);
    job.num_rows = std::max(job.num_rows, first_row + num_rows);
  }
  narrow_rows(kernels, counts, shape.inputs_, job);

  // Blocks of rows are whole tiles, but for the last. Many threads need more blocks to have work.
  const int most_rows = takes_bytes(counts) ? kMostByteRows : kMostRows;
  const int wanted = 4 * kernels.pool.size() / (num_columns * int(products.size()));
  std::vector<Product> blocks;
  for (const auto& [matrix, first_row, num_rows] : products) {
    const int64_t num_tiles = divide_up(num_rows, kTileRows);
    const int count =
        std::max(divide_up(num_rows, most_rows), std::min<int>(num_tiles / 2, wanted));
    for (int block = 0; block < count; block++) {
      const int first = block * num_tiles / count * kTileRows;
      const int end = std::min<int>(num_rows, (block + 1) * num_tiles / count * kTileRows);
      blocks.push_back({matrix, first_row + first, end - first});
    }
  }

  const MatmulSet& set = *kernels.set.matmul;
  float* scratch = kernels.matmul_scratch.reserve(set.scratch_floats * kernels.pool.size());
  kernels.pool.for_each(blocks.size() * num_columns, [&](int index, int thread) {
    const auto& [matrix, first_row, num_rows] = blocks[index / num_columns];
    const size_t i = index % num_columns;
    if (i + 1 >= matrix->columns_.size()) return;
    const MatmulTask task = {.panels = &matrix->panels_[i * (1 + job.gated)],
                             .bias = matrix->bias_.empty() ? nullptr : matrix->bias_.data(),
                             .column = matrix->columns_[i],
                             .width = matrix->columns_[i + 1] - matrix->columns_[i],
                             .first_row = first_row,
                             .num_rows = num_rows};
    set.multiply(job, task, scratch + thread * set.scratch_floats);
  });
}

void Matrix::multiply(const Buffer& x, int rows, Buffer& out, const Epilogue& epilogue) const {
  const Product product = {this, 0, rows};
  multiply_grouped({&product, 1}, x, out, epilogue);
}

}  // namespace tt
