#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "checkpoint/format/manifest.h"

namespace headrace {

// Answers questions about a checkpoint from its manifest: which records a rank sees, and which
// tensors are tied. It reads no tensor's file, so it works even if the data is damaged.
class Metadata {
 public:
  // Returns a range of the metadata file. Only a manifest that lists such a file needs it.
  using Fetch = std::function<std::string(MetadataRange)>;

  explicit Metadata(Manifest manifest, Fetch fetch = {});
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
  [[nodiscard]] std::string text_of(const TreeRecord& tree, const std::string& entry) const;
  // Returns the id of the tensor that the record gives the rank at this position of its list.
  std::size_t id_of(const TensorRecord& record, int position);

  const Manifest manifest_;
  const Fetch fetch_;
  std::unordered_map<std::string_view, const EntryRecord*> entries_;
  // The records of single ranks, made from those that have a `file_step`.
  std::deque<TensorRecord> of_one_rank_;
  // The ids by a hash of where their first pieces are.
  std::unordered_multimap<std::uint64_t, std::size_t> ids_;
  std::vector<const TensorRecord*> by_id_;
};

}  // namespace headrace
