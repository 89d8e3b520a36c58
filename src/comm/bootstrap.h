// This file sets up a group: the ranks meet, and choose shared memory or the network.
#pragma once

#include <memory>

#include "comm/common/members.h"
#include "comm/common/prefix_store.h"
#include "headrace/engine.h"
#include "headrace/group.h"

namespace headrace {

// Blocks until all ranks have joined, and returns the engine for their host tensors. It gives
// `store` a prefix that no other group has had, so that keys left by earlier groups do no harm.
std::unique_ptr<Engine> bootstrap_group(PrefixStore& store, const Members& members,
                                        const GroupOptions& options);

}  // namespace headrace
