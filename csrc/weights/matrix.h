// Weights packed into panels for one kernel set, and the parallel matmul over them.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "isa/matmul_set.h"
#include "runtime/buffer.h"
#include "runtime/kernels.h"
#include "weights/product_counts.h"

namespace tt {

// A checkpoint's [rows, columns] tensor. Strides are in bytes.
struct WeightView {
  const char* data;
  Scalar scalar;
  const BlockType* blocks;  // null unless it is quantised
  int64_t rows, columns, row_stride, column_stride;
};

// What happens to a matmul's sums, after the bias, before they reach the output.
struct Epilogue {
  // Added first. Null, or for each row either null or a term for each row of the stacked parts.
  const float* const* addends = nullptr;
  Activation activation = Activation::kNone;
  float limit = 0;  // of kClampedSwiglu
  bool accumulate = false;
};

// Where a matmul's rows come from.
struct Operand {
  const Buffer& x;
  // Null, or for each row the row of `x` that it reads. `x` then has no more rows than that.
  const int* sources = nullptr;
  // Null, or what writes a row of `x`. It runs just before that row is read, on the same thread.
  const std::function<void(int)>* write_row = nullptr;
  bool in_segments = false;  // see MatmulJob

  int source_of(int row) const { return sources ? sources[row] : row; }
};

class Matrix;

// One matrix, and the rows of the input and the output that it takes.
struct Product {
  const Matrix* matrix;
  int first_row, num_rows;
};

// Matrices of one shape, such as the chosen experts, in one parallel loop. The products' rows lie
// end to end from row 0.
void multiply_grouped(std::span<const Product> products, const Operand& operand, Buffer& out,
                      const Epilogue& epilogue);

class Matrix {
 public:
  // `parts` are stacked along their rows, or with `gated` are the gate and the up projection.
  Matrix(std::shared_ptr<Kernels> kernels, const std::vector<WeightView>& parts,
         const std::vector<float>& bias, bool gated, Arithmetic arithmetic);
  // From what save() wrote, with this very build and kernel set. It reads `data` in place.
  Matrix(std::shared_ptr<Kernels> kernels, std::string_view description, std::shared_ptr<char> data,
         size_t data_bytes, const std::vector<float>& bias);

  // Copies the panels to `data`, which has saved_bytes() of zeros, and returns their description.
  std::string save(char* data) const;
  size_t saved_bytes() const;

  int inputs() const { return inputs_; }
  int outputs() const { return outputs_; }
  bool gated() const { return gated_; }
  const char* data() const { return panels_[0].data; }
  size_t bytes() const { return bytes_; }
  const ProductCounts& products() const { return products_; }
  const std::vector<Panel>& panels() const { return panels_; }
  const std::vector<int>& columns() const { return columns_; }
  Kernels* kernels() const { return kernels_.get(); }

  void multiply(const Operand& operand, int rows, Buffer& out, const Epilogue& epilogue) const;
  // One output's weights, as an embedding table needs them.
  void read_row(int output, float* to, float scale, bool accumulate) const;
  // All of them, as [outputs][inputs]. The matrix must not be gated.
  void read_rows(float* to) const;

 private:
  friend void multiply_grouped(std::span<const Product>, const Operand&, Buffer&, const Epilogue&);

  void pack(const std::vector<PanelSource>& sources, Arithmetic arithmetic);
  void count_panels();

  std::shared_ptr<Kernels> kernels_;
  int inputs_, outputs_;
  bool gated_;
  std::vector<Panel> panels_;  // if gated, each of the gate's is followed by the up's
  std::vector<int> columns_;   // the first output of each panel or pair, and then `outputs_`
  ProductCounts products_ = {};
  size_t bytes_ = 0;
  std::vector<std::shared_ptr<char>> storage_;
  std::vector<float> bias_;
};

}  // namespace tt
