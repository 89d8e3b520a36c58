#pragma once

#include <memory>

#include "comm/common/members.h"
#include "comm/common/prefix_store.h"
#include "headrace/engine.h"

namespace headrace {

// Gives a network engine for host memory what the shared-memory one has by itself: it checks claims
// before each collective, has every reduction, and names the ranks that are to blame.
std::unique_ptr<Engine> make_checked_engine(std::unique_ptr<Engine> network, PrefixStore store,
                                            Members members);

}  // namespace headrace
