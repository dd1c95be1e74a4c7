// Weights packed for one kernel set, and the parallel matmul over them.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "isa/matmul_set.h"
#include "runtime/buffer.h"
#include "runtime/kernels.h"

namespace tt {

// A checkpoint's [rows, columns] tensor. Strides are in elements.
struct WeightView {
  const void* data;
  Format format;
  int64_t rows, columns, row_stride, column_stride;
};

// What happens to a matmul's sums, after the bias, before they reach the output.
struct Epilogue {
  Activation activation = Activation::kNone;
  float limit = 0;  // of kClampedSwiglu
  bool accumulate = false;
};

class Matrix;

// One matrix, and the rows of the input and the output that it takes.
struct Product {
  const Matrix* matrix;
  int first_row, num_rows;
};

// Matrices of one shape, such as the chosen experts, in one parallel loop. The products' rows lie
// end to end from row 0.
void multiply_grouped(std::span<const Product> products, const Buffer& x, Buffer& out,
                      const Epilogue& epilogue);

class Matrix {
 public:
  // `parts` are stacked along their rows, or with `gated` are the gate and the up projection.
  Matrix(std::shared_ptr<Kernels> kernels, const std::vector<WeightView>& parts,
         const std::vector<float>& bias, bool gated, Arithmetic arithmetic);

  int inputs() const { return inputs_; }
  int outputs() const { return outputs_; }
  bool gated() const { return gated_; }
  const char* data() const { return weights_.get(); }
  size_t bytes() const { return num_panels_ * panel_bytes_; }
  const Kernels* kernels() const { return kernels_.get(); }

  void multiply(const Buffer& x, int rows, Buffer& out, const Epilogue& epilogue,
                int first_row = 0) const;
  // One output's weights, as an embedding table needs them.
  void read_row(int output, float* to, float scale, bool accumulate) const;

 private:
  // The row of the stacked parts that a panel's lane holds, or -1 for padding.
  int source_row(int panel, int lane) const;
  void pack_floats(char* panel, int lane, const WeightView& part, int64_t row) const;
  // Returns the row's scale. `values` is scratch, of the padded inputs' size.
  float pack_integers(char* panel, int lane, const WeightView& part, int64_t row,
                      float* values) const;
  // The rows as the matmul's instruction takes them.
  void narrow_rows(MatmulJob& job, int rows) const;

  std::shared_ptr<Kernels> kernels_;
  int inputs_, padded_inputs_, outputs_, width_, num_panels_;
  bool gated_;
  Format format_;
  Input input_;
  size_t panel_bytes_;
  std::shared_ptr<char> weights_;
  std::vector<float> bias_, scales_;  // [panels][panel], or empty
};

}  // namespace tt
