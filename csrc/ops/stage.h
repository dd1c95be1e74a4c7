// The operations of a forward pass. truetoken/kernels/program.py says what each one does.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "batch.h"
#include "ops/attention.h"
#include "ops/cache.h"
#include "weights/matrix.h"

namespace tt {

using BufferPtr = std::shared_ptr<Buffer>;
using MatrixPtr = std::shared_ptr<Matrix>;

// Spans laid end to end, one row for each token.
struct Rows {
  const std::vector<Span>& spans;
  Ids token_ids, positions, slots;

  int size() const { return token_ids.size(); }
};

class Stage {
 public:
  Stage(Kernels& kernels, const Cache& cache) : kernels_(kernels), cache_(cache) {}
  Stage(const Stage&) = delete;  // its operations point to it

  void embed(BufferPtr out, MatrixPtr table, float scale, bool by_position);
  void rotary_angles(BufferPtr out, std::vector<float> inv_freq, float scale);
  void norm(BufferPtr out, BufferPtr x, std::vector<float> weight, std::vector<float> bias,
            float eps, bool center, bool accumulate);
  void matmul(BufferPtr out, BufferPtr x, MatrixPtr matrix, Activation activation, bool accumulate);
  void store_heads(BufferPtr qkv, int layer, int num_heads, BufferPtr angles,
                   std::vector<float> query_norm, std::vector<float> key_norm, float eps);
  void attend(BufferPtr out, BufferPtr queries, int layer, int num_heads, float scale, Keys keys,
              int64_t window, std::vector<float> relative_bias);
  void keep_hidden(BufferPtr hidden, float scale);

  // Checks every id and length, and touches nothing.
  Rows lay_out(const std::vector<Span>& spans) const;
  void run(const Rows& rows);

  // The work of one row: weights read, multiply-adds with them, and those for each key it sees.
  size_t weight_bytes = 0, products_per_row = 0, products_per_key = 0;

 private:
  using Op = std::function<void(const Rows&)>;

  void add(std::initializer_list<BufferPtr> buffers, Op op);
  void add_for_each_row(std::initializer_list<BufferPtr> buffers,
                        std::function<void(const Rows&, int)> op);

  Kernels& kernels_;
  const Cache& cache_;
  std::vector<Op> ops_;
  std::vector<MatrixPtr> matrices_;  // of the matmuls, in order
  std::vector<BufferPtr> buffers_;
  Attention attention_;
  int num_token_ids_ = kMaxSize, num_positions_ = kMaxSize;
  bool reads_source_ = false;
};

}  // namespace tt
