// Compiled once for each instruction set, as kernel_set.cpp is.
#include "matmul.h"
#include "probes.h"

namespace tt {

extern const MatmulSet TT_JOIN(TT_SET, _matmul) = {
    .panel_width = kPanelWidth,
    .chunk_words = kChunkWords,
    .scratch_floats = kScratchFloats,
    .lay_out = lay_out,
    .pack = pack,
    .read_rows = read_rows,
    .to_bf16_pairs = to_bf16_pairs,
    .to_input_groups = to_input_groups,
    .multiply = multiply,
    .spin_arithmetic = spin_arithmetic,
    .read_memory = read_memory,
};

}  // namespace tt
