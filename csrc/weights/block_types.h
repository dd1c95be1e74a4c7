// The quantised types that checkpoints come in, under GGUF's names.
#pragma once

#include <span>
#include <string_view>

#include "common/quantized.h"

namespace tt {

std::span<const BlockType> block_types();
const BlockType* find_block_type(std::string_view name);  // or null

// A type with a grid must be given it before a block is parsed, with each value as its rank among
// the distinct ones. Only the first is kept, since other threads may be reading it. Calls to these
// two must not overlap.
bool lacks_grid(std::string_view name);
void set_grid(std::string_view name, std::span<const uint8_t> ranks);

}  // namespace tt
