#include "block_types.h"

#include "block_parsers.h"
#include "grid_parsers.h"
#include "runtime/checks.h"

namespace tt {
namespace {

constexpr QuantLayout with_odd_eighths(Codes codes, float zero_point, int scale_shift = 0) {
  return {codes, Scales::kOddEighths, false, zero_point, scale_shift};
}

constexpr BlockType kBlockTypes[] = {
    {"Q4_0", 32, 18, {Codes::k4, Scales::kF16, false, 8}, parse_nibbles<false, false>},
    {"Q4_1", 32, 20, {Codes::k4, Scales::kF16, true, 0}, parse_nibbles<true, false>},
    {"Q5_0", 32, 22, {Codes::k5, Scales::kF16, false, 16}, parse_nibbles<false, true>},
    {"Q5_1", 32, 24, {Codes::k5, Scales::kF16, true, 0}, parse_nibbles<true, true>},
    {"Q8_0", 32, 34, {Codes::k8, Scales::kF16, false, 128}, parse_q8_0},
    {"Q2_K", 256, 84, {Codes::k2, Scales::kNibble, true, 0}, parse_q2_k},
    {"Q3_K", 256, 110, {Codes::k3, Scales::kByte, false, 4}, parse_q3_k},
    {"Q4_K", 256, 144, {Codes::k4, Scales::kByte, true, 0}, parse_q4_k<false>},
    {"Q5_K", 256, 176, {Codes::k5, Scales::kByte, true, 0}, parse_q4_k<true>},
    {"Q6_K", 256, 210, {Codes::k6, Scales::kByte, false, 32}, parse_q6_k},
    {"TQ1_0", 256, 54, {Codes::k2, Scales::kF16, false, 1, 4}, parse_tq1_0},
    {"TQ2_0", 256, 66, {Codes::k2, Scales::kF16, false, 1, 4}, parse_tq2_0},
    {"IQ1_S", 256, 50, {Codes::k2, Scales::kByte, false, 0.875, 1}, parse_iq1_s, &iq1_grid},
    {"IQ1_M", 256, 56, with_odd_eighths(Codes::kIq1Table, 16), parse_iq1_m, &iq1_grid},
    {"IQ2_XXS", 256, 66, with_odd_eighths(Codes::kIq2Table, 64, 1), parse_iq2_xxs, &iq2_xxs_grid},
    {"IQ2_XS", 256, 74, with_odd_eighths(Codes::kIq2Table, 64), parse_iq2_xs, &iq2_xs_grid},
    {"IQ2_S", 256, 82, with_odd_eighths(Codes::kIq2Table, 64), parse_iq2_s, &iq2_s_grid},
    {"IQ3_XXS", 256, 98, with_odd_eighths(Codes::kIq3Table, 128), parse_iq3_xxs, &iq3_xxs_grid},
    {"IQ3_S", 256, 110, {Codes::k4, Scales::kByte, false, 7.5}, parse_iq3_s, &iq3_s_grid},
    {"IQ4_NL", 32, 18, {Codes::kIq4Table, Scales::kF16, false, 128}, parse_nibbles<false, false>},
    {"IQ4_XS", 256, 136, {Codes::kIq4Table, Scales::kByte, false, 128}, parse_iq4_xs},
    {"MXFP4", 32, 17, {Codes::kFp4Table, Scales::kExponent, false, 16}, parse_mxfp4},
    {"FP8", 32, 36, {Codes::kFp8, Scales::kF32, false, 0}, parse_fp8},
};

}  // namespace

std::span<const BlockType> block_types() { return kBlockTypes; }

const BlockType* find_block_type(std::string_view name) {
  const BlockType* found = std::ranges::find(kBlockTypes, name, &BlockType::name);
  return found == std::end(kBlockTypes) ? nullptr : found;
}

bool lacks_grid(std::string_view name) {
  const BlockType* type = find_block_type(name);
  return type && type->grid && type->grid->ranks.empty();
}

void set_grid(std::string_view name, std::span<const uint8_t> ranks) {
  if (!lacks_grid(name)) return;
  Grid& grid = *find_block_type(name)->grid;
  require(ranks.size() == grid.num_points * grid.width, "a grid does not fit its type");
  grid.ranks.assign(ranks.begin(), ranks.end());
}

}  // namespace tt
