// Each function adds one operation to a stage. truetoken/kernels/operations.py has checked its
// arguments.
#pragma once

#include "ops/stage.h"

namespace tt::ops {

// rows.cpp
void embed(Stage& stage, BufferPtr out, MatrixPtr table, float scale, bool by_position);
void place_given(Stage& stage, BufferPtr out, int first_column, bool accumulate);
void clamp(Stage& stage, Columns out, Columns x, float low, float high);
void rotary_angles(Stage& stage, BufferPtr out, Values inv_freq, Values axes, float scale);
void rotate(Stage& stage, Columns heads, BufferPtr angles, int head_size);
void norm(Stage& stage, Columns out, Columns x, Values weight, Values bias, float eps, bool center,
          bool accumulate);
void add(Stage& stage, Columns out, Columns x, float scale, bool accumulate);
void multiply(Stage& stage, Columns x, Columns by, Gate gate);
void scale_by_position(Stage& stage, Columns x, float beta, int period);
void hidden_states(Stage& stage, BufferPtr x, int layer);

// attention.cpp
void store_kv(Stage& stage, const KvLayer& layer, Columns keys, Columns values);
void attend(Stage& stage, BufferPtr out, Columns queries, const KvLayer& layer, float scale,
            Keys keys, int radius, bool joins_given, int given_reach, Values relative_bias,
            Values sinks);

// recurrent.cpp
void convolve(Stage& stage, Columns out, Columns x, Values weight, Values bias,
              Activation activation);
void delta_rule(Stage& stage, BufferPtr out, BufferPtr qkv, Columns gates, Values rate, Values bias,
                int num_key_heads, bool tiled_heads);

// experts.cpp
void experts(Stage& stage, BufferPtr out, BufferPtr x, BufferPtr scores, int top_k, bool sigmoid,
             bool normalize, Values choice_bias, Values scales, std::vector<MatrixPtr> up,
             std::vector<MatrixPtr> down, Activation activation, float limit, bool accumulate);

}  // namespace tt::ops
