// Decides, for one set of files of an incremental save, which tensors are written and which are
// reused. A sample of each tensor finds those that change at every save, and they are written as in
// any save. The others are hashed whole, and are kept in parts.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/save/part_grouping.h"
#include "headrace/checkpointer.h"

namespace headrace {

// When a part is hashed, and copied if it has changed. Only a part whose tensors are all on the
// host, and keep their values until the fence, can wait until after the call.
enum class HashTime : std::uint8_t { at_call, after_call };

class ReusePlan {
 public:
  // Samples the host tensors. `plan` must outlive this object.
  ReusePlan(const SavePlan& plan, std::span<const DeviceUse> uses, ReuseHistory& history,
            FileSet set, int ranks);

  // Returns the files of the tensors that are in no part.
  [[nodiscard]] std::vector<SavePlan::Selection> other_files() const;
  [[nodiscard]] bool has_parts(HashTime time) const;

  // Queues the samples and hashes of the tensors on devices, on the caller's streams.
  void hash_on_devices(std::span<const DeviceUse> uses, const Owners& owners);
  // Returns the parts of this time, with their names and members. It blocks until their tensors are
  // hashed. `threads` look for the copies to reuse.
  std::vector<PlannedPart> decide(HashTime time, unsigned threads);
  // Waits for the devices, and adds their hashes to the history. It does so only once.
  void take_device_hashes();
  void settle() const;

  [[nodiscard]] std::uint64_t identity(std::size_t position) const {
    return tensors_[position].identity;
  }
  // Returns null for a tensor that cannot be hashed.
  [[nodiscard]] TensorHistory* history(std::size_t position) const {
    return tensors_[position].history;
  }

 private:
  struct Tracked {
    std::uint64_t identity = 0;
    TensorHistory* history = nullptr;
    bool is_hashed = false;  // It is hashed whole.
    bool is_in_part = false;
  };
  // The parts of the latest step that may still stand, and the tensors that are in none of them.
  struct Candidates {
    std::vector<PlannedPart> parts;
    std::vector<std::size_t> loose;
  };

  void track(std::span<const DeviceUse> uses);
  void leave_out_what_does_not_pay();
  void match_parts();
  void hash_whole(std::span<const std::size_t> positions);
  void name(PlannedPart& planned);
  [[nodiscard]] Candidates& candidates(HashTime time) {
    return candidates_.at(static_cast<std::size_t>(time));
  }

  const SavePlan& plan_;
  ReuseHistory& history_;
  FileSetHistory& set_;
  const int ranks_;
  std::vector<Tracked> tensors_;  // One for each item of the plan.
  std::array<Candidates, 2> candidates_;
  std::size_t bytes_in_parts_ = 0;
  std::set<PartName> names_;  // Those of all parts that stand, or may.
  std::vector<DeviceHashes> device_hashes_;
};

}  // namespace headrace
