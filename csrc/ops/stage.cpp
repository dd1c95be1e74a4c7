#include "ops/stage.h"

#include <algorithm>

#include "ops/adapters.h"

namespace tt {
namespace {

void check_blocks(const Ids& blocks, int first_position, int end_position, const Pages& pages) {
  require(int64_t(blocks.size()) * kBlock >= end_position, "a span has too few blocks");
  for (int i = first_position / kBlock; i * kBlock < end_position; i++) {
    require(pages.has(blocks[i]), "no such block");
  }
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
  require(out != x && matrix->inputs() == x->width && matrix->outputs() == out->width,
          "a matrix does not fit its buffers");
  work.weight_bytes += matrix->bytes(), work.products.add(matrix->products());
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
    matrix->multiply({.x = *x, .write_row = fuses ? &write_row : nullptr}, rows.size(), *out,
                     {.addends = addends, .activation = activation, .accumulate = accumulate});
  });
}

void Stage::check(const Span& span) const {
  const int length = checked_size(span.token_ids.size(), "a span's length is out of range");
  require(span.start >= 0 && span.start <= num_positions - length, "no such position");
  for (int token : span.token_ids) require(token >= 0 && token < num_token_ids, "no such token");
  const int end = span.start + length, first_seen = std::max(0, span.start + 1 - window);
  check_blocks(span.blocks, 0, end, cache[kBlocks]);
  if (window) check_blocks(span.window_blocks, first_seen, end, cache[kWindowBlocks]);
  if (reads_source) {
    checked_size(span.source_len, "a span lacks its source");
    check_blocks(span.source_blocks, 0, span.source_len, cache[kBlocks]);
  }
  if (recurrent) {
    require(span.state ? cache[kStates].has(*span.state) : span.start == 0, "no such state");
    for (int previous = 0; const auto& [num_tokens, page] : span.saves) {
      require(std::exchange(previous, num_tokens) < num_tokens && num_tokens <= length,
              "a save is out of range");
      require(cache[kStates].has(page), "no such state");
    }
  }
  for (int layer : span.hidden_layers) {
    require(layer >= 0 && layer < num_hidden_states, "no such layer");
  }
  require(span.hidden_out.size() == span.hidden_layers.size() * length * hidden_size,
          "the room for hidden states is out of range");
}

Rows Stage::lay_out(const std::vector<Span>& spans) const {
  Rows rows = {spans};
  for (const Span& span : spans) {
    check(span);
    checked_size(rows.size() + span.token_ids.size(), "a batch has too many rows");
    for (int position = span.start; int token : span.token_ids) {
      if (span.adapter) rows.by_adapter[span.adapter].push_back(rows.size());
      rows.span_of.push_back(&span), rows.token_ids.push_back(token);
      rows.positions.push_back(position++);
    }
  }
  return rows;
}

void Stage::run(const Rows& rows) {
  if (rows.size() == 0) return;
  for (const BufferPtr& buffer : buffers_) buffer->reserve(rows.size());
  for (const Op& op : ops_) op(rows);
}

}  // namespace tt
