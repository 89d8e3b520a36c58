// Lets idle pinned memory make room for other users of the pinned budget.
#pragma once

#include <cstddef>
#include <memory>

namespace headrace {

// Keeps buffers for reuse that count against the pinned budget.
class PinnedCache {
 public:
  virtual ~PinnedCache() = default;

  // Frees an idle buffer. Returns false if there is none. Any thread may call this.
  virtual bool free_one() = 0;
};

// Makes `empty_pinned` and `reserve_pinned` free the cache's buffers when the budget is exhausted.
void register_pinned_cache(std::weak_ptr<PinnedCache> cache);

// Reserves as `reserve_pinned` does, but frees nothing from a cache.
std::shared_ptr<const void> reserve_spare_pinned(std::size_t bytes);

}  // namespace headrace
