#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/save/dedup.h"
#include "checkpoint/save/fingerprints.h"
#include "checkpoint/save/save_plan.h"
#include "headrace/checkpointer.h"

namespace headrace {

// The tensors of a save that other ranks may hold too. They must keep their values until the ranks
// have compared them, and have decided who writes which.
class Replicas {
 public:
  // Copies those that the caller may change, if they are few, and points `layout` at the copies.
  Replicas(Layout& layout, std::span<const DeviceUse> uses, std::optional<std::size_t> budget);

  // Indices into the layout's tensors.
  [[nodiscard]] const std::vector<std::size_t>& indices() const noexcept { return indices_; }
  // Who keeps them as they are.
  [[nodiscard]] Timing timing() const noexcept { return timing_; }
  [[nodiscard]] const std::shared_ptr<const void>& copies() const noexcept { return copies_.owner; }

  // Blocks while it reads them all. They are followed by the attached files.
  [[nodiscard]] Holdings holdings(const Layout& layout,
                                  const std::map<std::string, std::string>& files) const;

 private:
  void copy(std::span<Stored* const> restless, std::size_t bytes, std::span<const Stream> streams,
            const Layout& layout);

  std::vector<std::size_t> indices_;
  Timing timing_ = Timing::any_time;
  Tensor copies_;
  std::vector<Task> copying_;
  std::optional<Fingerprints> fingerprints_;
};

}  // namespace headrace
