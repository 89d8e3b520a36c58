// The plan of a save says where each byte of a state goes, and when it is copied.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "headrace/state.h"
#include "memory/write_guard.h"

namespace headrace {

// Tensors whose size is a multiple of this come first in their file, and so are aligned to it.
inline constexpr std::size_t tensor_alignment = 16;

// Tensors lie in rising order of this, with no gaps. It is 0 for those of aligned size. The others
// follow in order of falling element size, which aligns each to its elements.
inline std::size_t packing_order(const Tensor& tensor) {
  return tensor.bytes() % tensor_alignment == 0 ? 0 : tensor_alignment / size_of(tensor.dtype);
}

enum class CopyDeadline : std::uint8_t {
  at_call,   // The caller may write the tensor as soon as `save` returns.
  by_fence,  // The caller does not write the tensor before the fence.
  any_time,  // The tensor is a copy that the save owns.
};

// One tensor that a save writes. Tied tensors share an item.
struct WriteItem {
  Tensor tensor;
  std::string key;
  CopyDeadline deadline = CopyDeadline::at_call;
  std::size_t file = 0;
  std::size_t index = 0;  // The index among the tensors of the whole state.
  bool sole = false;      // No other rank holds this tensor.
  std::size_t begin = 0;  // The offset within the file's data.
  std::size_t end = 0;
  bool parameter = false;
  WriteGuard* guard = nullptr;

  // Returns the view to read a host tensor through. See WriteGuard::read.
  [[nodiscard]] Tensor read() const { return guard != nullptr ? guard->read(tensor) : tensor; }
};

struct FileLayout {
  std::string name;
  std::vector<const WriteItem*> tensors{};  // In order of offset.
  std::size_t bytes = 0;

  // Returns the name without its suffix.
  [[nodiscard]] std::string_view stem() const;
};

// A run of whole chunks of one file's data. One staging block holds one range.
struct FileRange {
  std::size_t file;
  std::size_t begin;
  std::size_t end;
  bool at_call;
};

using Owners = std::vector<std::shared_ptr<const void>>;

class SavePlan {
 public:
  struct PlannedTensor {
    std::string name;
    std::size_t item;
    std::optional<Portion> portion;
  };
  struct PlannedEntry {
    std::string entry;
    std::string tree;
    std::vector<PlannedTensor> tensors{};
  };

  // Checks the state, finds tied tensors, and gives each tensor a file and a key. `alone` says that
  // no other rank takes part. Otherwise each rank writes only subsets of its plan.
  SavePlan(State state, bool alone);

  // Returns a plan for some of the tensors, in files whose stems end with `suffix`. That plan has
  // no entries.
  [[nodiscard]] SavePlan subset(std::span<const std::size_t> indices, std::string_view suffix,
                                Owners owners) const;
  // Returns that suffix for a rank's own tensors, or for its share of those that others hold too.
  static std::string rank_suffix(int rank, bool is_shared);

  struct Selection {
    std::string name;
    std::vector<std::size_t> positions{};  // In `items`.
  };
  // Returns a plan with just these files, and no entries.
  [[nodiscard]] SavePlan select(std::span<const Selection> files, Owners owners) const;

  [[nodiscard]] bool may_name_a_file(std::string_view name) const;

  // Returns the name that messages use for a tensor, such as "model.0.weight".
  [[nodiscard]] std::string path_of(std::size_t index) const;
  [[nodiscard]] const std::vector<PlannedEntry>& entries() const noexcept { return entries_; }

  // An item's deadline and source may be changed until `arrange` is called.
  std::span<WriteItem> items() noexcept { return items_; }
  [[nodiscard]] std::span<const WriteItem> items() const noexcept { return items_; }
  // Returns the objects that keep the tensors' memory alive. The items themselves own none of it.
  [[nodiscard]] const Owners& owners() const noexcept { return owners_; }
  Owners take_owners() { return std::exchange(owners_, {}); }

  // Splits large files between their tensors, so that so many writers can each have one, and makes
  // `ranges` alternate between the files. No part aims at less than `smallest_bytes`, or takes the
  // name of an attached file. model.safetensors stays whole, since other tools open it by name.
  void spread_over(std::size_t writers, std::size_t smallest_bytes,
                   const std::map<std::string, std::string>& attached);
  // Makes `ranges` alternate between the files as they are.
  void alternate_between_files() noexcept { is_spread_ = true; }

  // Sets the offsets. Tensors that are copied at the call are placed together, so that few chunks
  // also hold other tensors.
  void arrange();

  [[nodiscard]] const std::vector<FileLayout>& files() const noexcept { return files_; }
  [[nodiscard]] std::vector<FileRange> ranges(std::size_t chunk_bytes,
                                              std::size_t block_bytes) const;

  // Calls visit(item, begin, end) for each tensor that has bytes in [from, to) of a file's data.
  // `begin` and `end` are offsets within that tensor.
  template <typename Visit>
  void for_each_in(std::size_t file, std::size_t from, std::size_t to, const Visit& visit) const {
    const auto& tensors = files_[file].tensors;
    for (auto each = std::ranges::upper_bound(tensors, from, {}, &WriteItem::end);
         each != tensors.end() && (*each)->begin < to; ++each) {
      const WriteItem& item = **each;
      if (item.begin == item.end) continue;
      visit(item, std::max(from, item.begin) - item.begin, std::min(to, item.end) - item.begin);
    }
  }

 private:
  SavePlan() = default;

  using ByAddress = std::unordered_multimap<const void*, const PlannedTensor*>;

  PlannedEntry add(Entry entry, ByAddress& by_address);
  std::size_t file_named(std::string_view stem);
  void make_keys_unique();

  bool alone_ = true;
  bool is_spread_ = false;
  std::vector<PlannedEntry> entries_;
  std::vector<WriteItem> items_;
  std::vector<FileLayout> files_;
  Owners owners_;
};

}  // namespace headrace
