#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/state.h"
#include "headrace/stream.h"
#include "headrace/tensor.h"

namespace headrace {

using Metrics = std::map<std::string, double>;

// Identifies a commit, in any directory. Identifiers are ordered as the commits were.
struct CheckpointId {
  // Microseconds since 1970, but always above that of the commits that the job could see.
  std::int64_t sequence = 0;
  std::int64_t step = 0;
  // A branch is the commits that one job made in a row, with no resume in between. This is the
  // sequence of its first, or 0 for all checkpoints that record no history.
  std::int64_t branch = 0;

  friend auto operator<=>(const CheckpointId&, const CheckpointId&) = default;
};

// The commits that lead to a checkpoint, as the last of them on each branch, oldest first. It stays
// meaningful when those checkpoints have been deleted.
using History = std::vector<CheckpointId>;

// One committed checkpoint, open for reading. Its members throw Error::Kind::damaged, naming the
// file, when stored bytes are not the ones that were written.
class Checkpoint {
 public:
  struct StoredTensor {
    std::string name;
    DType dtype = DType::u8;
    Dims shape;
    // Tensors with one id are stored once: they were tied when they were saved.
    std::size_t id = 0;
    bool per_rank = false;  // it differed between the ranks that saved it
  };

  struct StoredEntry {
    std::string tree;
    std::vector<StoredTensor> tensors;
    // Whether some of it differed between the ranks that saved it.
    bool per_rank = false;
    // The trees that other ranks had instead, if it was asked for with `compared`.
    std::vector<std::string> other_trees{};
  };

  struct Target {
    std::size_t id = 0;
    Tensor tensor;
    std::string path{};                // what messages call it
    std::optional<Portion> portion{};  // if it takes only a box
  };

  // Opens a step's folder and checks its manifest.
  explicit Checkpoint(const std::filesystem::path& folder);
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;
  ~Checkpoint();

  [[nodiscard]] std::int64_t step() const noexcept;
  [[nodiscard]] int ranks() const noexcept;
  [[nodiscard]] const Metrics& metrics() const noexcept;
  [[nodiscard]] std::vector<std::string> entry_names() const;
  // Not always 0: the stages of a pipeline each save entries of their own.
  [[nodiscard]] int first_rank_with(const std::string& name) const;

  // An entry as `rank` saved it, if it did. Checks the sizes and headers of its files, unless the
  // checkpoint has very many, so the shapes that it gives are safe to allocate.
  std::optional<StoredEntry> entry(const std::string& name, int rank = 0, bool compared = false);

  // Why a target cannot take its stored tensor, as the rest of a sentence about it.
  [[nodiscard]] std::optional<std::string> misfit(const Target& target) const;

  // Fills the targets, on any device and with any strides, reading and checking only the chunks
  // that they need. Follows the work on `streams`, and blocks until all is in place.
  void read(std::span<const Target> targets, std::span<const Stream> streams = {},
            std::optional<std::size_t> memory_budget = {});

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace headrace
