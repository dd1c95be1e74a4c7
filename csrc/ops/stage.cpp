#include "ops/stage.h"

#include <algorithm>

#include "ops/adapters.h"

namespace tt {
namespace {

Rows lay_out(const std::vector<Span>& spans, int first_row, int end_row) {
  Rows rows = {spans};
  for (int before = 0; const Span& span : spans) {
    const int length = span.token_ids.size();
    for (int i = std::max(0, first_row - before); i < std::min(length, end_row - before); i++) {
      if (span.adapter) rows.by_adapter[span.adapter].push_back(rows.size());
      rows.span_of.push_back(&span), rows.token_ids.push_back(span.token_ids[i]);
      rows.positions.push_back(span.start + i);
    }
    before += length;
  }
  return rows;
}

void run_row_ops(const std::vector<Stage::RowOp>& ops, const Rows& rows, int row) {
  for (const Stage::RowOp& op : ops) op(rows, row);
}

}  // namespace

void Stage::add(std::initializer_list<Columns> used, Op op) {
  for (const Columns& columns : used) {
    if (!std::ranges::count(buffers_, columns.buffer)) buffers_.push_back(columns.buffer);
  }
  if (op) ops_.push_back(std::move(op)), open_loop_ = nullptr;
}

void Stage::add_row_op(std::initializer_list<Columns> used, RowOp op) {
  const auto loop = open_loop_ ? open_loop_ : std::make_shared<std::vector<RowOp>>();
  const Op run_loop = [this, loop](const Rows& rows) {
    for_each_row(rows, [&](int r) { run_row_ops(*loop, rows, r); });
  };
  add(used, open_loop_ ? Op() : run_loop);
  loop->push_back(std::move(op));
  open_loop_ = loop;
}

void Stage::matmul(BufferPtr out, BufferPtr x, MatrixPtr matrix, Activation activation,
                   bool accumulate) {
  require(matrix->kernels() == &kernels, "a matrix was packed for other kernels");
  matrices_.push_back(matrix);
  // The row operations just before, such as a norm, move into the loop that reads the rows.
  const std::shared_ptr<std::vector<RowOp>> loop = open_loop_;
  if (loop) ops_.pop_back();
  add({out, x}, [=, this, following = matrices_.size()](const Rows& rows) {
    const std::function<void(int)> write_row = [&](int r) { run_row_ops(*loop, rows, r); };
    const bool fuses = loop && rows.by_adapter.empty();  // adapters read the rows first
    if (loop && !fuses) for_each_row(rows, write_row);
    const Matrix& next = *matrices_[following % matrices_.size()];
    const float* const* addends = adapter_terms(*this, rows, *matrix, *x);
    kernels.pool.expect(next.data(), next.bytes());
    const Operand operand = {
        .x = *x, .write_row = fuses ? &write_row : nullptr, .in_segments = sums_in_segments};
    matrix->multiply(operand, rows.size(), *out,
                     {.addends = addends, .activation = activation, .accumulate = accumulate});
  });
}

void Stage::run_part(const std::vector<Span>& spans, size_t part, int first_row, int end_row) {
  require(part <= part_ends_.size(), "no such part");
  require(0 <= first_row && first_row < end_row, "no such rows");
  run(spans, part ? part_ends_[part - 1] : 0,
      part < part_ends_.size() ? part_ends_[part] : ops_.size(), first_row, end_row);
}

void Stage::run(const std::vector<Span>& spans, size_t first_op, size_t end_op, int first_row,
                int end_row) {
  const Rows rows = lay_out(spans, first_row, end_row);
  if (rows.size() == 0) return;
  int all_rows = 0;
  for (const Span& span : spans) all_rows += span.token_ids.size();
  for (const BufferPtr& buffer : buffers_) buffer->reserve(all_rows), buffer->origin = first_row;
  for (size_t i = first_op; i < end_op; i++) ops_[i](rows);
}

}  // namespace tt
