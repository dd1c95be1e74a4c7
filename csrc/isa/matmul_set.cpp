// Compiled once for each instruction set, as kernel_set.cpp is.
#include "matmul.h"
#include "narrowing.h"

namespace tt {

extern const MatmulSet TT_JOIN(TT_SET, _matmul) = {
    .panel = kPanel,
    .to_bf16_pairs = to_bf16_pairs,
    .matmul_panel = matmul_panel,
};

}  // namespace tt
