// A list of operations on a batch's rows. truetoken/kernels/program.py says what each one does.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <typeindex>
#include <vector>

#include "ops/cache.h"
#include "weights/matrix.h"

namespace tt {

using BufferPtr = std::shared_ptr<Buffer>;
using MatrixPtr = std::shared_ptr<Matrix>;
// A small tensor, copied from Python. Empty stands for none.
struct Values : std::vector<float> {
  const float* or_null() const { return empty() ? nullptr : data(); }
};

// Some neighbouring columns of a buffer, or all of them.
struct Columns {
  Columns(BufferPtr whole) : buffer(whole), start(0), width(whole->width) {}
  Columns(BufferPtr within, int first, int count) : buffer(within), start(first), width(count) {}
  float* row(size_t index) const { return buffer->row(index) + start; }

  BufferPtr buffer;
  int start, width;
};

// Spans laid end to end, one row for each token. In Stage::run_part, only some of those rows.
struct Rows {
  const std::vector<Span>& spans;
  std::vector<const Span*> span_of = {};
  Ids token_ids = {}, positions = {};
  std::map<const Adapter*, std::vector<int>> by_adapter = {};  // the rows that have one

  int size() const { return token_ids.size(); }
  int slot(int row, Store store = kBlocks) const {
    const Ids& blocks = store == kBlocks ? span_of[row]->blocks : span_of[row]->window_blocks;
    return blocks[positions[row] / kBlock] * kBlock + positions[row] % kBlock;
  }
};

class Stage {
 public:
  using Op = std::function<void(const Rows&)>;
  // Touches its own row only. Consecutive ones share one parallel loop.
  using RowOp = std::function<void(const Rows&, int row)>;

  Stage(Kernels& kernels, Cache& cache) : kernels(kernels), cache(cache) {}
  Stage(const Stage&) = delete;  // its operations point to it

  // Each of `used` gets room for the batch's rows.
  void add(std::initializer_list<Columns> used, Op op);
  void add_row_op(std::initializer_list<Columns> used, RowOp op);
  void matmul(BufferPtr out, BufferPtr x, MatrixPtr matrix, Activation activation, bool accumulate);
  template <class Body>
  void for_each_row(const Rows& rows, const Body& body) {
    // A block's worth, so that two threads seldom write the same cache lines of its keys.
    const int step = rows.size() > 2 * kBlock ? kBlock : 4;
    kernels.pool.for_each(divide_up(rows.size(), step), [&](int task, int) {
      for (int r = task * step; r < std::min(rows.size(), (task + 1) * step); r++) body(r);
    });
  }

  // The stage's one T: working memory that the operations of one kind share.
  template <class T>
  T& shared() {
    std::shared_ptr<void>& held = shared_[typeid(T)];
    if (!held) held = std::make_shared<T>();
    return *static_cast<T*>(held.get());
  }

  // Within a part, no row may read what another writes.
  void end_part() { part_ends_.push_back(ops_.size()), open_loop_ = nullptr; }

  void run(const std::vector<Span>& spans) { run(spans, 0, ops_.size(), 0, kMaxSize); }
  // The buffers carry over, so each part in turn must be given all the rows of the same spans, in
  // any number of calls. The stage must have no recurrent state.
  void run_part(const std::vector<Span>& spans, size_t part, int first_row, int end_row);

  Kernels& kernels;
  Cache& cache;
  bool sums_in_segments = false;  // of its matmuls; see MatmulJob

 private:
  void run(const std::vector<Span>& spans, size_t first_op, size_t end_op, int first_row,
           int end_row);

  std::vector<Op> ops_;
  std::vector<size_t> part_ends_;
  std::shared_ptr<std::vector<RowOp>> open_loop_;  // null unless the last operation is a row's
  std::vector<MatrixPtr> matrices_;                // of the matmuls, in order
  std::vector<BufferPtr> buffers_;
  std::map<std::type_index, std::shared_ptr<void>> shared_;
};

}  // namespace tt
