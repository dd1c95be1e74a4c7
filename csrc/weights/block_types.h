// The quantised types that checkpoints come in, under GGUF's names.
#pragma once

#include <span>

#include "common/quantized.h"

namespace tt {

std::span<const BlockType> block_types();

}  // namespace tt
