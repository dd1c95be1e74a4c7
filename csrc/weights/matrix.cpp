#include "weights/matrix.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace tt {
namespace {

// A block of input rows should stay in the second-level cache while the panels pass by.
constexpr int kRowBlockBytes = 220 << 10, kMinBlockRows = 48, kMaxBlockRows = 96;

float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t(bits) << 16); }

float from_f16(uint16_t bits) {
  const uint32_t rest = uint32_t(bits & 0x7fff) << 13;
  const float size = rest >= 0x0f800000 ? std::bit_cast<float>(rest | 0x7f800000)
                                        : std::bit_cast<float>(rest) * 0x1p112f;
  return bits & 0x8000 ? -size : size;
}

uint16_t to_bf16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float element(const void* data, Format format, int64_t index) {
  if (format == Format::kF32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return format == Format::kBf16 ? from_bf16(bits) : from_f16(bits);
}

// Where an input lies in a panel, in elements. Little-endian, so the high half comes second.
size_t float_index(Format format, size_t width, int lane, size_t input) {
  if (format == Format::kBf16) return (input / 2 * width + lane) * 2 + 1 - input % 2;
  return input * width + lane;
}

size_t group_bytes(size_t width) { return width * (1 + kGroup); }

size_t pair_index(size_t width, int lane, size_t input) {
  return (input / 2 * width + lane) * 2 + input % 2;
}

void read_floats(const WeightView& part, int64_t row, float* to) {
  const int64_t start = row * part.row_stride, step = part.column_stride;
  if (part.format == Format::kBf16 && step == 1) {  // the usual case, which vectorizes
    const uint16_t* from = static_cast<const uint16_t*>(part.data) + start;
    std::transform(from, from + part.columns, to, [](uint16_t bits) { return from_bf16(bits); });
  } else {
    for (int i = 0; i < part.columns; i++)
      to[i] = element(part.data, part.format, start + i * step);
  }
}

void quantize_group(const int16_t (&values)[kGroup], char* group, int width, int lane) {
  int16_t peak = 1;
  for (int16_t value : values) peak = std::max<int16_t>(peak, std::abs(value));
  const int multiplier = divide_up(peak, 127);
  static_assert(kIntLength <= 127 * 255);
  group[lane] = char(multiplier);
  const float inverse = 1.0f / multiplier;
  char bytes[kGroup];
  for (int i = 0; i < kGroup; i++) {
    // The sum's low bits are the nearest integer.
    bytes[i] = char(std::bit_cast<uint32_t>(values[i] * inverse + 0x1.8p23f));
  }
  for (int i = 0; i < kGroup; i += 2)
    std::memcpy(group + width + pair_index(width, lane, i), bytes + i, 2);
}

}  // namespace

Matrix::Matrix(std::shared_ptr<Kernels> kernels, const std::vector<WeightView>& parts,
               const std::vector<float>& bias, bool gated, Arithmetic arithmetic)
    : kernels_(std::move(kernels)), width_(kernels_->set.matmul->panel), gated_(gated) {
  require(!parts.empty(), "a matrix needs weights");
  inputs_ = checked_size(parts[0].columns, "a matrix's inputs are out of range");
  int64_t rows = 0;
  for (const WeightView& part : parts) {
    require(part.columns == inputs_ && part.format == parts[0].format, "a matrix's parts differ");
    rows += checked_size(part.rows, "a matrix's outputs are out of range");
  }
  require(!gated || (parts.size() == 2 && parts[0].rows == parts[1].rows), "gate and up differ");
  require(bias.empty() || int64_t(bias.size()) == rows, "a bias does not fit its matrix");
  outputs_ = checked_size(gated ? rows / 2 : rows, "a matrix's outputs are out of range");
  num_panels_ = divide_up(outputs_, gated ? width_ / 2 : width_);

  input_ = kernels_->matmul_input(arithmetic);
  format_ = input_ == Input::kFloat           ? parts[0].format
            : input_ == Input::kBf16Pairs     ? Format::kBf16
            : arithmetic == Arithmetic::kInt8 ? Format::kInt8
                                              : Format::kInt16;
  padded_inputs_ = round_up(inputs_, format_ == Format::kInt8 ? kGroup : 4);
  panel_bytes_ = format_ == Format::kInt8
                     ? padded_inputs_ / kGroup * group_bytes(width_)
                     : size_t(padded_inputs_) * width_ * (format_ == Format::kF32 ? 4 : 2);
  weights_ = kernels_->weights.take(bytes());
  if (!bias.empty()) bias_.resize(size_t(num_panels_) * width_);
  if (format_ == Format::kInt16 || format_ == Format::kInt8)
    scales_.resize(size_t(num_panels_) * width_);

  const size_t scratch_stride = round_up(padded_inputs_, kGroup);
  float* scratch = kernels_->prepared_rows.reserve(scratch_stride * kernels_->pool.size());
  kernels_->pool.for_each(num_panels_, [&](int panel, int thread) {
    char* to = weights_.get() + panel * panel_bytes_;
    for (int lane = 0; lane < width_; lane++) {
      int64_t row = source_row(panel, lane);
      if (row < 0) continue;
      if (!bias.empty()) bias_[size_t(panel) * width_ + lane] = bias[row];
      const WeightView* part = parts.data();
      for (; row >= part->rows; part++) row -= part->rows;
      if (scales_.empty()) {
        pack_floats(to, lane, *part, row);
      } else {
        scales_[size_t(panel) * width_ + lane] =
            pack_integers(to, lane, *part, row, scratch + thread * scratch_stride);
      }
    }
  });
}

int Matrix::source_row(int panel, int lane) const {
  const int width = gated_ ? width_ / 2 : width_, output = panel * width + lane % width;
  return output < outputs_ ? output + lane / width * outputs_ : -1;
}

float Matrix::pack_integers(char* panel, int lane, const WeightView& part, int64_t row,
                            float* values) const {
  const int width = width_, words = padded_inputs_ / 2;
  read_floats(part, row, values);
  std::fill(values + inputs_, values + padded_inputs_, 0.0f);
  const float scale = kernels_->set.to_int16(values, padded_inputs_, kIntLength, values);
  if (!std::isfinite(scale)) return scale;
  if (format_ == Format::kInt16) {
    for (size_t i = 0; i < size_t(words); i++)
      std::memcpy(panel + (i * width + lane) * 4, values + i, 4);
    return scale;
  }
  for (int i = 0; i < words; i += kGroup / 2, panel += group_bytes(width)) {
    int16_t group[kGroup];
    std::memcpy(group, values + i, sizeof group);
    quantize_group(group, panel, width, lane);
  }
  return scale;
}

void Matrix::pack_floats(char* panel, int lane, const WeightView& part, int64_t row) const {
  const int64_t start = row * part.row_stride, step = part.column_stride;
  const int inputs = inputs_, width = width_;
  auto value = [&](int i) { return element(part.data, part.format, start + i * step); };
  auto* halves = reinterpret_cast<uint16_t*>(panel);
  if (format_ == Format::kF32) {
    auto* floats = reinterpret_cast<float*>(panel);
    for (int i = 0; i < inputs; i++) floats[float_index(Format::kF32, width, lane, i)] = value(i);
  } else if (format_ != part.format) {
    for (int i = 0; i < inputs; i++)
      halves[float_index(format_, width, lane, i)] = to_bf16(value(i));
  } else {
    // In both 16-bit layouts, the next pair of inputs lies 2 * width elements on.
    const uint16_t* from = static_cast<const uint16_t*>(part.data) + start;
    const size_t even = float_index(format_, width, lane, 0),
                 odd = float_index(format_, width, lane, 1);
    int i = 0;
    if (format_ == Format::kBf16 && step == 1) {  // the usual case, a word at a time
      for (uint32_t pair; i + 1 < inputs; i += 2, halves += 2 * width) {
        std::memcpy(&pair, from + i, sizeof pair);
        pair = std::rotl(pair, 16);
        std::memcpy(halves + odd, &pair, sizeof pair);
      }
    }
    for (; i + 1 < inputs; i += 2, halves += 2 * width) {
      halves[even] = from[i * step], halves[odd] = from[(i + 1) * step];
    }
    if (i < inputs) halves[even] = from[i * step];
  }
}

void Matrix::read_row(int output, float* to, float scale, bool accumulate) const {
  const char* panel = weights_.get() + output / width_ * panel_bytes_;
  const int lane = output % width_;
  for (int i = 0; i < inputs_; i++) {
    float value;
    if (format_ == Format::kInt8) {
      const char* group = panel + i / kGroup * group_bytes(width_);
      value = scales_[output] *
              (uint8_t(group[lane]) * int8_t(group[width_ + pair_index(width_, lane, i % kGroup)]));
    } else if (format_ == Format::kInt16) {
      value =
          scales_[output] * reinterpret_cast<const int16_t*>(panel)[pair_index(width_, lane, i)];
    } else {
      value = element(panel, format_, float_index(format_, width_, lane, i));
    }
    to[i] = accumulate ? to[i] + value * scale : value * scale;
  }
}

void Matrix::narrow_rows(MatmulJob& job, int rows) const {
  constexpr int kRowsPerTask = 8;
  const size_t stride = round_up(padded_inputs_, kGroup) / 2 + 16;
  float* prepared = kernels_->prepared_rows.reserve(rows * (stride + 1));
  float* scales = prepared + rows * stride;
  kernels_->pool.for_each(divide_up(rows, kRowsPerTask), [&](int task, int) {
    for (int r = task * kRowsPerTask; r < std::min(rows, (task + 1) * kRowsPerTask); r++) {
      const float* row = job.x + r * job.x_stride;
      if (input_ == Input::kBf16Pairs) {
        kernels_->set.matmul->to_bf16_pairs(row, padded_inputs_, prepared + r * stride);
      } else {
        scales[r] = kernels_->set.to_int16(row, padded_inputs_, kIntLength, prepared + r * stride);
      }
    }
  });
  job.x = prepared, job.x_stride = stride, job.row_scales = scales;
}

void multiply_grouped(std::span<const Product> products, const Buffer& x, Buffer& out,
                      const Epilogue& epilogue) {
  for (const auto& [matrix, first, count] : products)
    matrix->multiply(x, count, out, epilogue, first);
}

void Matrix::multiply(const Buffer& x, int rows, Buffer& out, const Epilogue& epilogue,
                      int first_row) const {
  const KernelSet& set = kernels_->set;
  MatmulJob job = {.format = format_,
                   .input = input_,
                   .weights = weights_.get(),
                   .panel_bytes = panel_bytes_,
                   .inputs = padded_inputs_,
                   .outputs = outputs_,
                   .scales = scales_.empty() ? nullptr : scales_.data(),
                   .bias = bias_.empty() ? nullptr : bias_.data(),
                   .gated = gated_,
                   .x = x.row(first_row),
                   .x_stride = x.stride,
                   .row_scales = nullptr,
                   .out = out.row(first_row),
                   .out_stride = out.stride,
                   .activation = epilogue.activation,
                   .limit = epilogue.limit,
                   .accumulate = epilogue.accumulate};
  if (input_ != Input::kFloat) narrow_rows(job, rows);
  const size_t scratch_stride = format_ == Format::kInt8 ? size_t(padded_inputs_) / 2 * width_ : 0;
  float* scratch = kernels_->widened_panels.reserve(scratch_stride * kernels_->pool.size());

  // Blocks are whole tiles, but for the last. Many threads need more blocks to have work.
  const int fitting =
      std::clamp<int>(kRowBlockBytes / (job.x_stride * 4), kMinBlockRows, kMaxBlockRows);
  const int num_tiles = divide_up(rows, kTileRows);
  const int num_blocks = std::max(divide_up(rows, fitting),
                                  std::min(num_tiles / 2, 4 * kernels_->pool.size() / num_panels_));
  kernels_->pool.for_each(num_blocks * num_panels_, [&](int task, int thread) {
    const int64_t block = task / num_panels_;
    const int first = block * num_tiles / num_blocks * kTileRows;
    const int end = std::min<int>(rows, (block + 1) * num_tiles / num_blocks * kTileRows);
    set.matmul->matmul_panel(job, task % num_panels_, first, end - first,
                             scratch + thread * scratch_stride);
  });
}

}  // namespace tt
