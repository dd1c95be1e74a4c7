// Cuts a checkpoint's tensors into panels, and chooses how each is stored.
#include "matrix.h"

#include <algorithm>
#include <numeric>

namespace tt {
namespace {

// Consecutive rows of one type share a panel, whichever parts they come from.
void cut_into_panels(std::span<const WeightView> parts, int width,
                     std::vector<PanelSource>& sources, std::vector<int>& columns) {
  int column = 0, filled = width;
  for (const WeightView& part : parts) {
    if (filled < width &&
        (sources.back().scalar != part.scalar || sources.back().blocks != part.blocks)) {
      filled = width;
    }
    for (int64_t row = 0; row < part.rows; row++, column++, filled++) {
      if (filled == width) {
        sources.push_back({part.scalar, part.blocks, int(part.columns), {}});
        columns.push_back(column), filled = 0;
      }
      const int copies = row + 1 < part.rows ? 1 : width - filled;
      std::fill_n(sources.back().rows + filled, copies,
                  PanelSource::Row{part.data + row * part.row_stride, part.column_stride});
    }
  }
  columns.push_back(column);
}

// The encoding that needs no luck with the values. Quantised weights stay as they are, and meet
// either floats or bytes.
Panel plain_panel(const Kernels& kernels, const PanelSource& source, Arithmetic arithmetic) {
  Panel panel = {};
  const bool rounds_to_bytes = arithmetic == Arithmetic::kInt8 || arithmetic == Arithmetic::kW8A8;
  if (source.blocks || arithmetic == Arithmetic::kW8A8) {
    const bool has_integers = !source.blocks || source.blocks->layout.codes != Codes::kFp8;
    panel.encoding = Encoding::kQuantized;
    panel.input =
        rounds_to_bytes && has_integers ? kernels.matmul_input(arithmetic) : Input::kFloat;
    return panel;
  }
  panel.input =
      rounds_to_bytes ? kernels.attention_input(arithmetic) : kernels.matmul_input(arithmetic);
  if (panel.input == Input::kFloat) {
    panel.encoding = source.scalar == Scalar::kF32   ? Encoding::kF32
                     : source.scalar == Scalar::kF16 ? Encoding::kF16
                                                     : Encoding::kBf16;
  } else {
    panel.encoding = panel.input == Input::kBf16Pairs   ? Encoding::kBf16
                     : arithmetic == Arithmetic::kW8A16 ? Encoding::kInt8
                                                        : Encoding::kInt16;
  }
  return panel;
}

}  // namespace

Matrix::Matrix(std::shared_ptr<Kernels> kernels, const std::vector<WeightView>& parts,
               const std::vector<float>& bias, bool gated, Arithmetic arithmetic)
    : kernels_(std::move(kernels)), gated_(gated), bias_(bias) {
  require(!parts.empty(), "a matrix needs weights");
  inputs_ = checked_size(parts[0].columns, "a matrix's inputs are out of range");
  int64_t rows = 0;
  for (const WeightView& part : parts) {
    require(part.columns == inputs_, "a matrix's parts differ");
    rows += checked_size(part.rows, "a matrix's outputs are out of range");
  }
  require(!gated || (parts.size() == 2 && parts[0].rows == parts[1].rows), "gate and up differ");
  require(bias.empty() || int64_t(bias.size()) == rows, "a bias does not fit its matrix");
  outputs_ = checked_size(gated ? rows / 2 : rows, "a matrix's outputs are out of range");

  const int width = kernels_->set.matmul->panel_width;
  std::vector<PanelSource> sources;
  if (gated) {
    std::vector<PanelSource> gates, ups;
    cut_into_panels({&parts[0], 1}, width, gates, columns_), columns_.clear();
    cut_into_panels({&parts[1], 1}, width, ups, columns_);
    for (size_t i = 0; i < gates.size(); i++) sources.insert(sources.end(), {gates[i], ups[i]});
  } else {
    cut_into_panels(parts, width, sources, columns_);
  }
  pack(sources, arithmetic);
}

void Matrix::pack(const std::vector<PanelSource>& sources, Arithmetic arithmetic) {
  const MatmulSet& set = *kernels_->set.matmul;
  Pool& pool = kernels_->pool;
  const size_t scratch_stride = round_up(inputs_, kGroup) * set.panel_width / 2;
  float* scratch = kernels_->matmul_scratch.reserve(scratch_stride * pool.size());
  panels_.resize(sources.size());
  std::vector<int> pending(sources.size());
  std::iota(pending.begin(), pending.end(), 0);
  // Packing goes by a sample of the weights. A second round takes the few panels that it misled.
  for (bool packs = kernels_->packs_weights; !pending.empty(); packs = false) {
    pool.for_each(pending.size(), [&](int i, int) {
      const PanelSource& source = sources[pending[i]];
      Panel& panel = panels_[pending[i]] = plain_panel(*kernels_, source, arithmetic);
      Panel packed = panel;
      const bool is_int16 = panel.encoding == Encoding::kInt16;
      packed.encoding = is_int16 ? Encoding::kPackedInt16 : Encoding::kPackedBf16;
      if (packs && (is_int16 || panel.encoding <= Encoding::kBf16) && set.lay_out(packed, source)) {
        panel = packed;
      } else {
        set.lay_out(panel, source);
      }
    });
    size_t bytes = 0;
    for (int index : pending) bytes += round_up(panels_[index].bytes, 64);
    char* next = storage_.emplace_back(kernels_->weights.take(bytes)).get();
    for (int index : pending)
      panels_[index].data = next, next += round_up(panels_[index].bytes, 64);
    pool.for_each(pending.size(), [&](int i, int thread) {
      const int index = pending[i];
      if (set.pack(panels_[index], sources[index], scratch + thread * scratch_stride))
        pending[i] = -1;
    });
    std::erase(pending, -1);
  }
  count_panels();
}

void Matrix::count_panels() {
  for (size_t i = 0; i < panels_.size(); i++) {
    const int* columns = &columns_[i / (1 + gated_)];
    bytes_ += panels_[i].bytes;
    products_.of(panels_[i].input) += size_t(columns[1] - columns[0]) * inputs_;
  }
}

void Matrix::read_row(int output, float* to, float scale, bool accumulate) const {
  thread_local std::vector<float> row;
  row.resize(inputs_);
  const int index = std::ranges::upper_bound(columns_, output) - columns_.begin() - 1;
  kernels_->set.matmul->read_rows(panels_[index], output - columns_[index], 1, inputs_, row.data());
  for (int i = 0; i < inputs_; i++) to[i] = accumulate ? to[i] + row[i] * scale : row[i] * scale;
}

void Matrix::read_rows(float* to) const {
  require(!gated_, "a gated matrix has no rows of its own");
  kernels_->pool.for_each(panels_.size(), [&](int i, int) {
    kernels_->set.matmul->read_rows(panels_[i], 0, columns_[i + 1] - columns_[i], inputs_,
                                    to + size_t(columns_[i]) * inputs_);
  });
}

}  // namespace tt
