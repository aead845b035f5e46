#include "optimizer/simplify.h"

namespace graphkiln {

void simplify(Graph& graph) { graph.sweep(); }

}  // namespace graphkiln
