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

class CheckpointSource;

using Metrics = std::map<std::string, double>;

// Identifies a commit, in any directory. Identifiers are ordered as the commits were.
struct CheckpointId {
  // Microseconds since 1970, raised if necessary above the sequence of every commit that the job
  // could see.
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
    bool per_rank = false;  // The tensor differed between the ranks that saved it.
  };

  struct StoredEntry {
    std::string tree;
    std::vector<StoredTensor> tensors;
    // True if any part of the entry differed between the ranks that saved it.
    bool per_rank = false;
    // The different trees that other ranks saved. This is filled only if `entry` is called with
    // `compared`.
    std::vector<std::string> other_trees{};
  };

  struct Target {
    std::size_t id = 0;
    Tensor tensor;
    std::string path{};                // The name that messages use for the tensor.
    std::optional<Portion> portion{};  // Set this to read only a box of the stored tensor.
    bool cast = false;                 // Lets the tensor have another floating-point type.
  };

  // Opens a step's folder and checks its manifest.
  explicit Checkpoint(const std::filesystem::path& folder);
  // Reads through a source of the library's own, such as one for another tool's files.
  explicit Checkpoint(std::unique_ptr<CheckpointSource> source);
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;
  ~Checkpoint();

  [[nodiscard]] CheckpointSource& source() const noexcept { return *source_; }
  [[nodiscard]] std::int64_t step() const noexcept;
  [[nodiscard]] int ranks() const noexcept;
  [[nodiscard]] const Metrics& metrics() const noexcept;
  [[nodiscard]] std::vector<std::string> entry_names() const;
  // Returns the lowest rank that saved an entry. That is not always 0, since the stages of a
  // pipeline each save entries of their own.
  [[nodiscard]] int first_rank_with(const std::string& name) const;

  // Returns an entry as `rank` saved it, or none if that rank did not. It checks the sizes and
  // headers of the entry's files, so that the shapes are safe to allocate, unless the checkpoint
  // has very many files.
  std::optional<StoredEntry> entry(const std::string& name, int rank = 0, bool compared = false);

  // Returns the reason why a target cannot take its stored tensor, or nothing if it can. The text
  // completes a sentence that starts with the target's name.
  [[nodiscard]] std::optional<std::string> misfit(const Target& target) const;

  // Fills the targets, which may be on any device and have any strides. It reads and checks only
  // the chunks that they need. The copies are ordered after the work on `streams`, and the call
  // blocks until they have ended.
  void read(std::span<const Target> targets, std::span<const Stream> streams = {},
            std::optional<std::size_t> memory_budget = {});

 private:
  std::unique_ptr<CheckpointSource> source_;
};

}  // namespace headrace
