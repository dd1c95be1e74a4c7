// The parallel matmul: cuts the work into tasks.
#include <algorithm>

#include "operand.h"

namespace tt {
namespace {

// A task's sums for rows of bytes are read and written for every group, so they must fit the
// nearest cache.
constexpr int kMostByteRows = 48;

// Each block decodes the weights anew, but threads with few tasks wait for one another. So blocks
// may shrink far to give each thread a few tasks, and a little to give it many.
constexpr struct {
  int tasks_per_thread, least_tiles;
} kBalances[] = {{3, 2}, {12, 12}};

}  // namespace

void multiply_grouped(std::span<const Product> products, const Operand& operand, Buffer& out,
                      const Epilogue& epilogue) {
  if (products.empty()) return;
  const Matrix& shape = *products[0].matrix;
  Kernels& kernels = *shape.kernels_;
  MatmulJob job = {};
  job.outputs = shape.outputs_, job.gated = shape.gated_, job.addends = epilogue.addends;
  job.in_segments = operand.in_segments;
  job.activation = epilogue.activation, job.limit = epilogue.limit;
  job.accumulate = epilogue.accumulate, job.out = out.row(0), job.out_stride = out.stride;
  ProductCounts counts = {};
  int num_columns = 0;
  for (const auto& [matrix, first_row, num_rows] : products) {
    counts.add(matrix->products_);
    num_columns = std::max<int>(num_columns, matrix->columns_.size() - 1);
  }

  // Blocks of rows are whole tiles, but for the last.
  const int most_rows = counts.has_bytes() ? kMostByteRows : kMostRows;
  const int tasks_per_block = num_columns * products.size();
  std::vector<Product> blocks;
  for (const auto& [matrix, first_row, num_rows] : products) {
    const int64_t num_tiles = divide_up(num_rows, kTileRows);
    int count = divide_up(num_rows, most_rows);
    for (const auto [tasks_per_thread, least_tiles] : kBalances) {
      const int wanted = divide_up(tasks_per_thread * kernels.pool.size(), tasks_per_block);
      count = std::max(count, std::min<int>(wanted, num_tiles / least_tiles));
    }
    for (int block = 0; block < count; block++) {
      const int first = block * num_tiles / count * kTileRows;
      const int end = std::min<int>(num_rows, (block + 1) * num_tiles / count * kTileRows);
      blocks.push_back({matrix, first_row + first, end - first});
    }
  }
  if (blocks.empty()) return;
  prepare_rows(kernels, operand, blocks, counts, job);

  const MatmulSet& set = *kernels.set.matmul;
  // A thread's scratch has the kernel's floats, and then the groups of its latest block. It gathers
  // those itself, so that they lie in its own cache.
  const size_t group_floats =
      kMostByteRows * job.groups_per_row * sizeof(InputGroup) / sizeof(float);
  const size_t scratch_floats = set.scratch_floats + group_floats;
  float* all_scratch = kernels.matmul_scratch.reserve(scratch_floats * kernels.pool.size());
  std::vector<const Product*> gathered(kernels.pool.size());
  kernels.pool.for_each(blocks.size() * num_columns, [&](int index, int thread) {
    const Product& block = blocks[index / num_columns];
    const auto& [matrix, first_row, num_rows] = block;
    const size_t i = index % num_columns;
    if (i + 1 >= matrix->columns_.size()) return;
    float* scratch = all_scratch + thread * scratch_floats;
    auto* groups = reinterpret_cast<InputGroup*>(scratch + set.scratch_floats);
    if (job.groups_per_row && gathered[thread] != &block) {
      gather_groups(job, operand, block, groups);
      gathered[thread] = &block;
    }
    const MatmulTask task = {.panels = &matrix->panels_[i * (1 + job.gated)],
                             .bias = matrix->bias_.empty() ? nullptr : matrix->bias_.data(),
                             .column = matrix->columns_[i],
                             .width = matrix->columns_[i + 1] - matrix->columns_[i],
                             .first_row = first_row,
                             .num_rows = num_rows,
                             .groups = groups};
    set.multiply(job, task, scratch);
  });
}

void Matrix::multiply(const Operand& operand, int rows, Buffer& out,
                      const Epilogue& epilogue) const {
  const Product product = {this, 0, rows};
  multiply_grouped({&product, 1}, operand, out, epilogue);
}

}  // namespace tt
