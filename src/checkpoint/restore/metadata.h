#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "checkpoint/format/manifest.h"

namespace headrace {

// Answers questions about a checkpoint from its manifest alone: which records a rank sees, and
// which tensors are tied. It does no I/O, so it works even if the data is damaged.
class Metadata {
 public:
  explicit Metadata(Manifest manifest);
  Metadata(const Metadata&) = delete;
  Metadata& operator=(const Metadata&) = delete;

  [[nodiscard]] const Manifest& manifest() const noexcept { return manifest_; }

  // Checkpoint describes these three. `entry` gives each tensor its id, so it is not thread-safe.
  [[nodiscard]] std::vector<std::string> entry_names() const;
  [[nodiscard]] int first_rank_with(const std::string& name) const;
  std::optional<Checkpoint::StoredEntry> entry(const std::string& name, int rank, bool compared);

  // Returns the record of a tensor that `entry` has returned.
  [[nodiscard]] const TensorRecord& tensor(std::size_t id) const;

 private:
  // Orders tensors so that two are equivalent if they are tied.
  struct ByStorage {
    bool operator()(const TensorRecord* a, const TensorRecord* b) const {
      return std::tie(a->pieces, a->dtype, a->shape) < std::tie(b->pieces, b->dtype, b->shape);
    }
  };

  std::size_t id_of(const TensorRecord& tensor);

  const Manifest manifest_;
  std::unordered_map<std::string_view, const EntryRecord*> entries_;
  std::map<const TensorRecord*, std::size_t, ByStorage> ids_;
  std::vector<const TensorRecord*> by_id_;
};

}  // namespace headrace
