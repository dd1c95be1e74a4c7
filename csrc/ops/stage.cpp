#include "ops/stage.h"

#include <algorithm>

#include "runtime/scalar_functions.h"

namespace tt {
namespace {

// A block's worth, so that two threads seldom write the same cache lines of its keys.
constexpr int kRowsPerTask = kBlock;

const float* or_null(const std::vector<float>& values) {
  return values.empty() ? nullptr : values.data();
}

void check_blocks(const Ids& blocks, int num_positions, const Cache& cache) {
  require(int64_t(blocks.size()) * kBlock >= num_positions, "a span has too few blocks");
  for (int block : blocks) require(block >= 0 && block < cache.num_blocks, "no such block");
}

}  // namespace

void Stage::add(std::initializer_list<BufferPtr> buffers, Op op) {
  for (const BufferPtr& buffer : buffers) {
    if (buffer && !std::count(buffers_.begin(), buffers_.end(), buffer)) buffers_.push_back(buffer);
  }
  ops_.push_back(std::move(op));
}

void Stage::add_for_each_row(std::initializer_list<BufferPtr> buffers,
                             std::function<void(const Rows&, int)> op) {
  add(buffers, [this, op](const Rows& rows) {
    const int step = rows.size() > 2 * kRowsPerTask ? kRowsPerTask : 4;
    kernels_.pool.for_each(divide_up(rows.size(), step), [&](int task, int) {
      for (int r = task * step; r < std::min(rows.size(), (task + 1) * step); r++) op(rows, r);
    });
  });
}

void Stage::embed(BufferPtr out, MatrixPtr table, float scale, bool by_position) {
  require(!table->gated() && table->inputs() == out->width, "an embedding does not fit its buffer");
  int& limit = by_position ? num_positions_ : num_token_ids_;
  limit = std::min(limit, table->outputs());
  add_for_each_row({out}, [=](const Rows& rows, int r) {
    table->read_row((by_position ? rows.positions : rows.token_ids)[r], out->row(r), scale,
                    by_position);
  });
}

void Stage::rotary_angles(BufferPtr out, std::vector<float> inv_freq, float scale) {
  const size_t half = inv_freq.size();
  require(size_t(out->width) == 2 * half, "rotary frequencies do not fit their buffer");
  for (float value : inv_freq) require(std::abs(value) < 1e6f, "a rotary frequency is too large");
  add_for_each_row({out}, [=](const Rows& rows, int r) {
    for (size_t i = 0; i < half; i++) {
      // The angle is rounded to float32, as transformers rounds it.
      const CosSin turn = cos_sin(float(rows.positions[r]) * inv_freq[i]);
      out->row(r)[i] = float(turn.cos) * scale, out->row(r)[half + i] = float(turn.sin) * scale;
    }
  });
}

void Stage::norm(BufferPtr out, BufferPtr x, std::vector<float> weight, std::vector<float> bias,
                 float eps, bool center, bool accumulate) {
  const size_t n = x->width;
  require(out->width == x->width && weight.size() == n && (bias.empty() || bias.size() == n),
          "a norm does not fit its buffers");
  add_for_each_row({out, x}, [=, this](const Rows&, int r) {
    kernels_.set.norm(out->row(r), x->row(r), n, weight.data(), or_null(bias), eps, center,
                      accumulate);
  });
}

void Stage::matmul(BufferPtr out, BufferPtr x, MatrixPtr matrix, Activation activation,
                   bool accumulate) {
  require(matrix->kernels() == &kernels_, "a matrix was packed for other kernels");
  require(out != x && matrix->inputs() == x->width && matrix->outputs() == out->width,
          "a matrix does not fit its buffers");
  weight_bytes += matrix->bytes();
  products_per_row += size_t(matrix->inputs()) * matrix->outputs() * (matrix->gated() ? 2 : 1);
  matrices_.push_back(matrix);
  add({out, x}, [=, this, following = matrices_.size()](const Rows& rows) {
    const Matrix& next = *matrices_[following % matrices_.size()];
    kernels_.pool.expect(next.data(), next.bytes());
    matrix->multiply(*x, rows.size(), *out, {.activation = activation, .accumulate = accumulate});
  });
}

void Stage::store_heads(BufferPtr qkv, int layer, int num_heads, BufferPtr angles,
                        std::vector<float> query_norm, std::vector<float> key_norm, float eps) {
  const int size = cache_.layout.size, kv_heads = cache_.num_heads;
  require(layer >= 0 && layer < cache_.num_layers, "no such layer");
  require(num_heads >= 0 && (num_heads + 2ll * kv_heads) * size == qkv->width,
          "the heads do not fit their buffer");
  require(!angles || (angles->width <= size && angles->width % 2 == 0),
          "the rotation does not fit a head");
  require(
      query_norm.size() == key_norm.size() && (key_norm.empty() || key_norm.size() == size_t(size)),
      "a norm does not fit a head");
  add_for_each_row({qkv, angles}, [=, this](const Rows& rows, int r) {
    for (int h = 0; h < num_heads + kv_heads; h++) {
      float* head = qkv->row(r) + h * size;
      if (const float* weight = or_null(h < num_heads ? query_norm : key_norm)) {
        kernels_.set.norm(head, head, size, weight, nullptr, eps, false, false);
      }
      if (angles) kernels_.set.rotate(head, angles->row(r), angles->width / 2);
      if (h >= num_heads)
        cache_.store(kernels_.set, rows.slots[r], layer, h - num_heads, head,
                     head + kv_heads * size);
    }
  });
}

void Stage::attend(BufferPtr out, BufferPtr queries, int layer, int num_heads, float scale,
                   Keys keys, int64_t window, std::vector<float> relative_bias) {
  require(layer >= 0 && layer < cache_.num_layers, "no such layer");
  require(num_heads > 0 && num_heads % cache_.num_heads == 0, "the heads do not form groups");
  require(out != queries && int64_t(num_heads) * cache_.layout.size == out->width &&
              out->width <= queries->width,
          "the heads do not fit their buffers");
  require(window >= 0 && (window == 0 || keys == Keys::kCausal), "a window must look back");
  const size_t per_head = relative_bias.size() / num_heads;
  require(relative_bias.empty() ||
              (per_head * num_heads == relative_bias.size() && per_head % 2 && per_head < kMaxSize),
          "a relative bias does not fit the heads");
  products_per_key += 2 * out->width;
  reads_source_ |= keys == Keys::kSource;
  add({out, queries}, [=, this](const Rows& rows) {
    const AttentionJob job = {.queries = queries->row(0),
                              .query_stride = queries->stride,
                              .out = out->row(0),
                              .out_stride = out->stride,
                              .cache = cache_.head(0, layer, 0),
                              .block_stride = cache_.block_stride,
                              .head = cache_.layout,
                              .group = num_heads / cache_.num_heads,
                              .scale = scale,
                              .causal = keys == Keys::kCausal,
                              .window = int(std::min<int64_t>(window, kMaxSize)),
                              .relative_bias = or_null(relative_bias),
                              .reach = int(per_head / 2)};
    attention_.run(kernels_, job, keys, cache_.num_heads, rows.spans);
  });
}

void Stage::keep_hidden(BufferPtr hidden, float scale) {
  require(hidden->width == cache_.hidden_size, "the hidden states do not fit the cache");
  add_for_each_row({hidden}, [=, this](const Rows& rows, int r) {
    std::transform(hidden->row(r), hidden->row(r) + hidden->width, cache_.hidden(rows.slots[r]),
                   [scale](float value) { return value * scale; });
  });
}

Rows Stage::lay_out(const std::vector<Span>& spans) const {
  Rows rows = {spans, {}, {}, {}};
  for (const Span& span : spans) {
    const int length = checked_size(span.token_ids.size(), "a span's length is out of range");
    require(span.start >= 0 && span.start <= num_positions_ - length, "no such position");
    checked_size(rows.size() + length, "a batch has too many rows");
    check_blocks(span.blocks, span.start + length, cache_);
    if (reads_source_) {
      check_blocks(span.source_blocks, checked_size(span.source_len, "a span lacks its source"),
                   cache_);
    }
    for (int position = span.start; int token : span.token_ids) {
      require(token >= 0 && token < num_token_ids_, "no such token");
      rows.token_ids.push_back(token);
      rows.positions.push_back(position);
      rows.slots.push_back(span.blocks[position / kBlock] * kBlock + position % kBlock);
      position++;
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
