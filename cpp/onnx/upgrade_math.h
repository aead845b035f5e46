// Older meanings of the arithmetic operators. Each function edits a node or replaces it.

#pragma once

#include "ops/core/builder.h"

namespace graphkiln {

// Before opset 7, a second operand matched the first from a given axis on, not at its end.
void align_second_operand(Builder& b);

// BatchNormalization with spatial = 0 had statistics for each element of an item.
void spell_out_batch_norm_per_element(Builder& b);
// BatchNormalization was in training if it had more than one output.
void name_training_mode(Builder& b);
// Saturating casts to the float8 types without minus zero made NaN of infinity.
void cast_infinity_to_nan(Builder& b);
void default_to_first_signal_axis(Builder& b);
void give_mask_the_input_type(Builder& b);
// GroupNormalization had one scale and one bias for each group.
void spread_groups_over_channels(Builder& b);
void name_hamming_coefficients(Builder& b);
// MeanVarianceNormalization had other attributes before it joined the standard.
void spell_out_experimental_settings(Builder& b);

}  // namespace graphkiln
