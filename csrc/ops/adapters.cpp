#include "ops/adapters.h"

#include <algorithm>
#include <cstring>

namespace tt {
namespace {

constexpr int kRowsPerTask = 32;
constexpr int kColumnsOfB = 32 * kBlock;  // of one task; a task for A takes one strip

// Working memory, indexed by the batch's rows.
struct Terms {
  Scratch low_rank, outputs;
  std::vector<const float*> of_row;
  std::vector<StripJob> jobs_of_a, jobs_of_b;
};

// Cuts a whole product into tasks. Those of one row read the weights from first to last.
void cut(StripJob job, const std::vector<int>& rows, int width, std::vector<StripJob>& jobs) {
  for (size_t first = 0; first < rows.size(); first += kRowsPerTask) {
    job.rows = &rows[first], job.num_rows = std::min<size_t>(kRowsPerTask, rows.size() - first);
    for (job.first_column = 0; job.first_column < job.matrix->outputs; job.first_column += width) {
      job.end_column = std::min(job.first_column + width, job.matrix->outputs);
      jobs.push_back(job);
    }
  }
}

int stacked_outputs(const Matrix& matrix) { return matrix.outputs() * (matrix.gated() ? 2 : 1); }

}  // namespace

const char* Adapter::copy(const void* data, size_t bytes, size_t room) {
  char* kept = storage_.emplace_back(arena_.take(std::max<size_t>(room, 1))).get();
  if (bytes) std::memcpy(kept, data, bytes);
  return kept;
}

Strips Adapter::keep(const void* data, Scalar scalar, int inputs, int outputs,
                     const std::vector<float>& bias, float scale) {
  require(bias.empty() || bias.size() == size_t(outputs), "a bias does not fit its adapter");
  const size_t padded = round_up(outputs, kBlock);
  const size_t bytes = padded * inputs * (scalar == Scalar::kF32 ? 4 : 2);
  Strips strips = {copy(data, bytes, bytes), scalar, inputs, outputs, nullptr, scale};
  if (!bias.empty()) {
    const char* kept = copy(bias.data(), bias.size() * sizeof(float), padded * sizeof(float));
    strips.bias = reinterpret_cast<const float*>(kept);
  }
  return strips;
}

void Adapter::add(MatrixPtr matrix, const Strips& a, const std::vector<Strips>& b) {
  Update update = {matrix, a};
  int64_t rank = 0, outputs = 0;
  for (const Strips& module : b) {
    update.modules.push_back({module, int(rank), int(outputs)});
    rank += module.inputs, outputs += module.outputs;
  }
  require(a.inputs == matrix->inputs() && a.outputs == rank && outputs == stacked_outputs(*matrix),
          "an adapter does not fit its matrix");
  updates_.insert_or_assign(matrix.get(), std::move(update));
}

const Adapter::Update* Adapter::find(const Matrix& matrix) const {
  const auto found = updates_.find(&matrix);
  return found == updates_.end() ? nullptr : &found->second;
}

const float* const* adapter_terms(Stage& stage, const Rows& rows, const Matrix& matrix,
                                  const Buffer& x) {
  int rank = 0;
  for (const auto& [adapter, its_rows] : rows.by_adapter) {
    if (const auto* update = adapter->find(matrix)) rank = std::max(rank, update->a.outputs);
  }
  if (rank == 0) return nullptr;

  Terms& terms = stage.shared<Terms>();
  const size_t rank_stride = round_up(rank, kBlock);
  const size_t stride = round_up(stacked_outputs(matrix), kBlock) + kBlock;
  float* low_rank = terms.low_rank.reserve(rows.size() * rank_stride);
  float* outputs = terms.outputs.reserve(rows.size() * stride);
  terms.of_row.assign(rows.size(), nullptr), terms.jobs_of_a.clear(), terms.jobs_of_b.clear();
  for (const auto& [adapter, its_rows] : rows.by_adapter) {
    const Adapter::Update* update = adapter->find(matrix);
    if (!update) continue;
    for (int row : its_rows) terms.of_row[row] = outputs + row * stride;
    StripJob job = {};
    job.matrix = &update->a, job.x = x.row(0), job.x_stride = x.stride;
    job.out = low_rank, job.out_stride = rank_stride;
    cut(job, its_rows, kBlock, terms.jobs_of_a);
    for (const auto& [b, first_rank, first_output] : update->modules) {
      job.matrix = &b, job.x = low_rank + first_rank, job.x_stride = rank_stride;
      job.out = outputs + first_output, job.out_stride = stride;
      cut(job, its_rows, kColumnsOfB, terms.jobs_of_b);
    }
  }
  // Two parallel loops, however many adapters the batch has.
  for (const std::vector<StripJob>* jobs : {&terms.jobs_of_a, &terms.jobs_of_b}) {
    stage.kernels.pool.for_each(
        jobs->size(), [&](int task, int) { stage.kernels.set.multiply_strips((*jobs)[task]); });
  }
  return terms.of_row.data();
}

}  // namespace tt
