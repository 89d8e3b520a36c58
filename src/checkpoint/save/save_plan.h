// Where each byte of a state goes, and when it is copied.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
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

enum class Timing : std::uint8_t {
  at_call,   // the caller may write it as soon as `save` returns
  by_fence,  // the caller leaves it alone until the fence
  any_time,  // it is our own copy
};

struct Stored {
  Tensor tensor;
  std::string key;
  Timing timing = Timing::at_call;
  std::size_t file = 0;
  std::size_t index = 0;  // among the tensors of the whole state
  bool sole = false;      // no other rank holds it
  std::size_t begin = 0;  // within the file's data
  std::size_t end = 0;
  bool parameter = false;
  WriteGuard* guard = nullptr;

  // Gives the view to read a host tensor through. See WriteGuard::read.
  [[nodiscard]] Tensor read() const { return guard != nullptr ? guard->read(tensor) : tensor; }
};

struct FileLayout {
  std::string name;
  std::vector<const Stored*> tensors{};  // by offset
  std::size_t bytes = 0;
};

// A run of whole chunks of one file's data: what one staging block holds.
struct Slice {
  std::size_t file;
  std::size_t begin;
  std::size_t end;
  bool at_call;
};

using Owners = std::vector<std::shared_ptr<const void>>;

class Layout {
 public:
  struct Name {
    std::string name;
    std::size_t stored;
    std::optional<Portion> portion;
  };
  struct Named {
    std::string entry;
    std::string tree;
    std::vector<Name> tensors{};
  };

  // Checks the state, finds tied tensors, and gives each tensor a file and a key. Unless this
  // process saves `alone`, only parts of the layout are written.
  Layout(State state, bool alone);

  // Some of its tensors, in files that bear the rank and the suffix. It has no entries.
  [[nodiscard]] Layout part(std::span<const std::size_t> indices, int rank, std::string_view suffix,
                            Owners owners) const;
  [[nodiscard]] bool may_name_a_file(std::string_view name) const;

  // What messages call the tensor of this index, such as "model.0.weight".
  [[nodiscard]] std::string path_of(std::size_t index) const;
  [[nodiscard]] const std::vector<Named>& entries() const noexcept { return entries_; }

  // Timings and sources may change until `arrange`.
  std::span<Stored> stored() noexcept { return stored_; }
  [[nodiscard]] std::span<const Stored> stored() const noexcept { return stored_; }
  // What keeps the tensors' memory alive. The tensors themselves hold none of it.
  [[nodiscard]] const Owners& owners() const noexcept { return owners_; }
  Owners take_owners() { return std::exchange(owners_, {}); }

  // Sets the offsets. Tensors that are copied at the call lie together, so few chunks mix the two.
  void arrange();

  [[nodiscard]] const std::vector<FileLayout>& files() const noexcept { return files_; }
  [[nodiscard]] std::vector<Slice> slices(std::size_t chunk_bytes, std::size_t block_bytes) const;

  // Calls visit(stored, begin, end) for each tensor with bytes in [from, to) of a file's data,
  // giving the stretch within that tensor.
  template <typename Visit>
  void for_each_in(std::size_t file, std::size_t from, std::size_t to, const Visit& visit) const {
    const auto& tensors = files_[file].tensors;
    for (auto each = std::ranges::upper_bound(tensors, from, {}, &Stored::end);
         each != tensors.end() && (*each)->begin < to; ++each) {
      const Stored& stored = **each;
      if (stored.begin == stored.end) continue;
      visit(stored, std::max(from, stored.begin) - stored.begin,
            std::min(to, stored.end) - stored.begin);
    }
  }

 private:
  Layout() = default;

  using ByAddress = std::unordered_multimap<const void*, const Name*>;

  Named add(Entry entry, ByAddress& by_address);
  std::size_t file_named(std::string_view stem);
  void make_keys_unique();

  bool alone_ = true;
  std::vector<Named> entries_;
  std::vector<Stored> stored_;
  std::vector<FileLayout> files_;
  Owners owners_;
};

}  // namespace headrace
