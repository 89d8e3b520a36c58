#pragma once

#include <memory>

#include "comm/common/members.h"
#include "comm/common/prefix_store.h"
#include "headrace/engine.h"
#include "headrace/group.h"

namespace headrace {

// Blocks until all ranks have come, and gives the engine for their host tensors. `board` gets a
// prefix that no other group has had, so what earlier ones left in the store does no harm.
std::unique_ptr<Engine> bootstrap_group(PrefixStore& store, const Members& members,
                                        const GroupOptions& options);

}  // namespace headrace
