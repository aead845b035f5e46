#pragma once

#include "runtime/bind/binder.h"

namespace graphkiln::cpu {

// Emits the node's formula as a step of its own, after `anchor` if it has one.
void emit_map(Binder& binder, const View& anchor = {});

}  // namespace graphkiln::cpu
