// Compiled once for each instruction set, with TT_SET as its name and TT_LANES floats to a vector.
#include "attention.h"
#include "narrowing.h"
#include "recurrent.h"
#include "rows.h"
#include "strips.h"

#define TT_QUOTE(name) #name
#define TT_NAME(name) TT_QUOTE(name)

namespace tt {

extern const MatmulSet TT_JOIN(TT_SET, _matmul);

const KernelSet TT_SET = {
    .name = TT_NAME(TT_SET),
    .matmul = &TT_JOIN(TT_SET, _matmul),
    .multiply_strips = multiply_strips,
    .to_int16 = to_int16,
    .attend = attend,
    .merge_state = merge_state,
    .write_attention = write_attention,
    .norm = norm,
    .rotate = rotate,
    .softcap = softcap,
    .add = add,
    .multiply = multiply,
    .activate_gate = activate_gate,
    .convolve = convolve,
    .delta_gates = delta_gates,
    .delta_rule = delta_rule,
    .maximum = maximum,
    .exp_sum = exp_sum,
    .count_at_least = count_at_least,
    .find_at_least = find_at_least,
};

}  // namespace tt
