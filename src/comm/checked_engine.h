// This file adds call checks and failure reports to the network engines, Gloo and MPI.
#pragma once

#include <memory>

#include "comm/common/members.h"
#include "comm/common/prefix_store.h"
#include "headrace/engine.h"

namespace headrace {

// Wraps a network engine for host memory, and adds what the shared-memory engine has built in. The
// result compares call signatures before each collective, supports every reduction, and names the
// ranks that caused a failure.
std::unique_ptr<Engine> make_checked_engine(std::unique_ptr<Engine> network, PrefixStore store,
                                            Members members);

}  // namespace headrace
