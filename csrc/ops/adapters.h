// LoRA adapters. A row that has one gains scale * (x @ A.T) @ B.T in each matmul that it adapts.
#pragma once

#include <unordered_map>

#include "isa/strip_job.h"
#include "ops/stage.h"

namespace tt {

// Built once, and only read from then on.
class Adapter {
 public:
  // A matrix may stack several modules. This is the B of one, which has no inputs if not adapted.
  struct Module {
    Strips b;
    int first_rank, first_output;
  };
  struct Update {
    MatrixPtr matrix;
    Strips a;  // of all its modules, stacked
    std::vector<Module> modules = {};
  };

  // Copies the weights, which are laid out as Strips, and the bias unless that is empty.
  Strips keep(const void* data, Scalar scalar, int inputs, int outputs,
              const std::vector<float>& bias, float scale);
  // `b` has the modules in the order of the matrix's rows, and of the rows of `a`.
  void add(MatrixPtr matrix, const Strips& a, const std::vector<Strips>& b);
  const Update* find(const Matrix& matrix) const;

 private:
  const char* copy(const void* data, size_t bytes, size_t room);

  Arena arena_;
  std::vector<std::shared_ptr<char>> storage_;
  std::unordered_map<const Matrix*, Update> updates_;
};

// The Epilogue's addends for one matmul, which last until the next call. Null if no row has any.
const float* const* adapter_terms(Stage& stage, const Rows& rows, const Matrix& matrix,
                                  const Buffer& x);

}  // namespace tt
