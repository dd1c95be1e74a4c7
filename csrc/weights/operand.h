// Puts a matmul's rows into the forms that its panels take.
#pragma once

#include "matrix.h"

namespace tt {

// Sets the job's rows. Each block is the rows of some tasks, and they lie end to end from row 0.
void prepare_rows(Kernels& kernels, const Operand& operand, std::span<const Product> blocks,
                  const ProductCounts& counts, MatmulJob& job);

// Copies a block's prepared groups to [group][row], the order in which a task takes them.
void gather_groups(const MatmulJob& job, const Operand& operand, const Product& block,
                   InputGroup* to);

}  // namespace tt
