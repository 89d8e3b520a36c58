#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/repository/catalog.h"
#include "checkpoint/repository/warnings.h"
#include "headrace/keep.h"

namespace headrace {

// Throws if a count is below 1.
void validate(const Keep& keep);

// The newest checkpoint in the history of `head` whose parameters have no NaN, and that is not
// known to be damaged. `listed` is in commit order. Gives null if there is none.
const Listed* last_good(const std::vector<Listed>& listed, const Summary& head);

// The steps that `keep` deletes after the commit of `head`, oldest commit first. They are all of
// that commit's run, unless the job may `overwrite` other runs. One whose manifest is damaged is
// neither counted nor deleted, since its run is unknown.
std::vector<std::int64_t> expired(const std::vector<Listed>& listed, const Summary& head,
                                  const Keep& keep, bool overwrite, PendingWarnings& warnings);

}  // namespace headrace
