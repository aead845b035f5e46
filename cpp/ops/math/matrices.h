#pragma once

namespace graphkiln {

class Inference;

// The shape of the matrix product of the first two inputs, whatever their types.
void infer_product_shape(Inference& rule);

}  // namespace graphkiln
