#pragma once

#include "optimizer/engine/rule.h"

// Rearranges weights at load into what a device's products take.
namespace graphkiln::device {

// These expand quantized weights, for which no device has a product.
std::vector<Rule> weight_rules();

// Joins the products of one value with several matrices, as of queries, keys and values, into one.
// It leaves the joining of the weights to constant folding.
void merge_products(Graph& graph);

}  // namespace graphkiln::device
