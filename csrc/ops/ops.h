// Each function checks its arguments and adds one operation to a stage.
#pragma once

#include "ops/stage.h"

namespace tt::ops {

// rows.cpp
void embed(Stage& stage, BufferPtr out, MatrixPtr table, float scale, bool by_position);
void rotary_angles(Stage& stage, BufferPtr out, Values inv_freq, float scale);
void rotate(Stage& stage, Columns heads, BufferPtr angles, int head_size);
void norm(Stage& stage, Columns out, Columns x, Values weight, Values bias, float eps, bool center,
          bool accumulate);
void hidden_states(Stage& stage, BufferPtr x);

// attention.cpp
void store_kv(Stage& stage, const KvLayer& layer, Columns keys, Columns values);
void attend(Stage& stage, BufferPtr out, Columns queries, const KvLayer& layer, float scale,
            Keys keys, Values relative_bias);

}  // namespace tt::ops
