#pragma once

#include <string>

#include "checkpoint/coordinator/coordinator.h"
#include "storage/storage.h"

namespace headrace {

// Returns the lowest rank for which `folder` is the same folder as for this one. All ranks call it,
// with the same `token`, which no earlier call has had.
//
// Host names and paths cannot tell, since containers on one host may have separate disks, and
// separate hosts have the same paths. So each rank leaves a name in its folder, and reads the
// others' names there.
int lowest_rank_sharing(const Path& folder, const std::string& token, Coordinator& coordinator,
                        const std::string& call);

}  // namespace headrace
