#include "checkpoint/save/save_plan.h"

#include <optional>
#include <string_view>
#include <tuple>
#include <unordered_set>

#include "base/errors.h"
#include "checkpoint/format/manifest.h"
#include "checkpoint/format/safetensors.h"

namespace headrace {
namespace {

// Each file costs a sync, so entries past this many share one.
constexpr std::size_t max_own_files = 16;
constexpr std::string_view shared_stem = "state";
constexpr std::string_view rank_infix = "-rank";

// Lower case only, since some file systems fold case.
bool can_name_a_file(std::string_view name) {
  return !name.empty() && name.size() <= 64 && name != shared_stem && name.front() != '-' &&
         name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-") == std::string_view::npos;
}

bool is_bare_tensor(const Entry& entry) {
  return !entry.tensors.empty() && entry.tensors.front().name.empty() &&
         entry.tensors.back().name.empty();
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.dtype == b.dtype && a.shape == b.shape && a.strides == b.strides && a.device == b.device;
}

// For two tensors of this shape. A manifest lets them share bytes only as the same box.
bool is_same_box(const std::optional<Portion>& a, const std::optional<Portion>& b,
                 const Dims& shape) {
  const auto is_whole = [&](const std::optional<Portion>& each) {
    return !each || each->whole == shape;
  };
  if (is_whole(a) || is_whole(b)) return is_whole(a) && is_whole(b);
  return a->whole == b->whole && a->origin == b->origin;
}

void refuse_repeated_entries(const State& state) {
  std::unordered_set<std::string_view> names(state.size());
  for (const Entry& entry : state) {
    if (!names.insert(entry.name).second)
      fail(Kind::invalid, "'", entry.name, "' is twice in the state");
  }
}

bool are_boxes_of_one_tensor(const NamedTensor& a, const NamedTensor& b) {
  return a.name == b.name && a.portion && b.portion && a.portion->whole == b.portion->whole &&
         a.tensor.dtype == b.tensor.dtype;
}

void check_tensors(const Entry& entry, bool alone) {
  std::unordered_set<std::string_view> names(entry.tensors.size());
  std::size_t held = 0;  // of the tensor that the latest boxes belong to
  for (auto each = entry.tensors.begin(); each != entry.tensors.end(); ++each) {
    const std::string& name = each->name;
    const Tensor& tensor = each->tensor;
    const std::optional<Portion>& portion = each->portion;
    const auto refuse = [&](const auto&... why) {
      fail(Kind::invalid, "'", each->name, "' in entry '", entry.name, "' ", why...);
    };
    if (attempt([&] { each->tensor.validate(); }) || tensor.shape.size() > max_tensor_rank) {
      refuse("is not a valid tensor of at most ", max_tensor_rank, " axes");
    }
    const bool continues =
        each != entry.tensors.begin() && are_boxes_of_one_tensor(each[-1], *each);
    if (!continues && !names.insert(name).second)
      fail(Kind::invalid, "'", name, "' is twice in entry '", entry.name, "'");
    if (!portion) continue;

    if (tensor.bytes() > 0 && !portion->holds(tensor.shape))
      refuse("is not within ", describe(tensor.dtype, portion->whole));
    held = (continues ? held : 0) + tensor.bytes();
    const bool ends = each + 1 == entry.tensors.end() || !are_boxes_of_one_tensor(*each, each[1]);
    if (alone && ends && held != Tensor::over(nullptr, tensor.dtype, portion->whole).bytes()) {
      refuse(
          "is sharded, and this process has only a part of it; all ranks have to save it together");
    }
  }
}

}  // namespace

Layout::Layout(State state, bool alone) : alone_(alone), entries_(state.size()) {
  refuse_repeated_entries(state);
  ByAddress by_address;
  // The model goes first, so that its file has all its weights, whatever they are tied to.
  const auto model = std::ranges::find(state, "model", &Entry::name);
  if (model != state.end()) {
    entries_[static_cast<std::size_t>(model - state.begin())] = add(std::move(*model), by_address);
  }
  for (auto entry = state.begin(); entry != state.end(); ++entry) {
    if (entry == model) continue;
    entries_[static_cast<std::size_t>(entry - state.begin())] = add(std::move(*entry), by_address);
  }
  // One of our files is what shows that a folder without its manifest was a checkpoint.
  if (files_.empty()) file_named(shared_stem);
  make_keys_unique();
}

std::size_t Layout::file_named(std::string_view stem) {
  const std::string name = std::string(stem).append(safetensors_suffix);
  const auto index =
      static_cast<std::size_t>(std::ranges::find(files_, name, &FileLayout::name) - files_.begin());
  if (index == files_.size()) files_.push_back({name});
  return index;
}

Layout::Named Layout::add(Entry entry, ByAddress& by_address) {
  check_tensors(entry, alone_);
  const bool has_own_file =
      entry.name == "model" || (alone_ && can_name_a_file(entry.name) && !is_bare_tensor(entry) &&
                                files_.size() < max_own_files);
  std::optional<std::size_t> file;
  Named named{entry.name, std::move(entry.tree)};
  named.tensors.reserve(entry.tensors.size());  // `by_address` points into it

  for (NamedTensor& each : entry.tensors) {
    Tensor& tensor = each.tensor;
    if (auto owner = std::move(tensor.owner);
        owner && (owners_.empty() || owners_.back() != owner)) {
      owners_.push_back(std::move(owner));
    }
    const auto [first, last] = by_address.equal_range(tensor.data);
    const auto tie = std::find_if(first, last, [&](const auto& other) {
      return is_same_view(stored_[other.second->stored].tensor, tensor) &&
             is_same_box(other.second->portion, each.portion, tensor.shape);
    });
    if (tie != last) {
      const std::size_t index = tie->second->stored;
      if (!each.fenced) stored_[index].timing = Timing::at_call;
      if (each.parameter) stored_[index].parameter = true;
      named.tensors.push_back({std::move(each.name), index, std::move(each.portion)});
      continue;
    }
    if (!file) file = file_named(has_own_file ? entry.name : shared_stem);
    std::string key = each.name.empty() ? entry.name : each.name;
    if (!has_own_file && !each.name.empty()) key.insert(0, entry.name + ".");
    const bool sole = each.portion && each.portion->sole;
    named.tensors.push_back({std::move(each.name), stored_.size(), std::move(each.portion)});
    if (tensor.bytes() > 0) by_address.emplace(tensor.data, &named.tensors.back());
    stored_.push_back({std::move(tensor), std::move(key),
                       each.fenced ? Timing::by_fence : Timing::at_call, *file, stored_.size(),
                       sole});
    stored_.back().guard = each.guard;
    stored_.back().parameter = each.parameter;
  }
  return named;
}

std::string Layout::path_of(std::size_t index) const {
  for (const Named& entry : entries_) {
    const auto found = std::ranges::find(entry.tensors, index, &Name::stored);
    if (found == entry.tensors.end()) continue;
    return found->name.empty() ? entry.entry : text(entry.entry, ".", found->name);
  }
  return stored_[index].key;
}

void Layout::make_keys_unique() {
  std::vector<std::unordered_set<std::string_view>> taken(files_.size(), {metadata_key});
  for (std::size_t i = 0; i < stored_.size(); ++i) {
    std::string& key = stored_[i].key;
    while (!taken[stored_[i].file].insert(key).second) key += "#" + std::to_string(i);
  }
}

void Layout::arrange() {
  // After the aligned sizes come the others by falling width, which aligns each to its elements.
  const auto place = [](const Stored* stored) {
    const bool odd = stored->tensor.bytes() % tensor_alignment != 0;
    const auto width = static_cast<int>(size_of(stored->tensor.dtype));
    return std::tuple(odd, odd ? -width : 0, (stored->timing == Timing::at_call) != odd, stored);
  };
  std::vector<Stored*> order;
  order.reserve(stored_.size());
  for (Stored& stored : stored_) order.push_back(&stored);
  std::ranges::sort(order, {}, place);
  for (Stored* stored : order) {
    FileLayout& file = files_[stored->file];
    stored->begin = file.bytes;
    stored->end = file.bytes += stored->tensor.bytes();
    file.tensors.push_back(stored);
  }
}

std::vector<Slice> Layout::slices(std::size_t chunk_bytes, std::size_t block_bytes) const {
  std::vector<Slice> slices;
  for (std::size_t file = 0; file < files_.size(); ++file) {
    for (std::size_t begin = 0; begin < files_[file].bytes; begin += chunk_bytes) {
      const std::size_t end = std::min(begin + chunk_bytes, files_[file].bytes);
      bool at_call = false;
      for_each_in(file, begin, end, [&](const Stored& stored, std::size_t, std::size_t) {
        at_call = at_call || stored.timing == Timing::at_call;
      });
      if (begin > 0 && slices.back().at_call == at_call &&
          end - slices.back().begin <= block_bytes) {
        slices.back().end = end;
      } else {
        slices.push_back({file, begin, end, at_call});
      }
    }
  }
  return slices;
}

Layout Layout::part(std::span<const std::size_t> indices, int rank, std::string_view suffix,
                    Owners owners) const {
  Layout part;
  part.owners_ = std::move(owners);
  std::vector<std::string> stems;
  stems.reserve(files_.size());
  for (const FileLayout& file : files_) {
    stems.push_back(text(file.name.substr(0, file.name.size() - safetensors_suffix.size()),
                         rank_infix, rank, suffix));
  }
  for (const std::size_t index : indices) {
    Stored& stored = part.stored_.emplace_back(stored_[index]);
    stored.file = part.file_named(stems[stored.file]);
  }
  if (rank == 0 && suffix.empty() && stored_.empty()) part.file_named(stems.front());
  return part;
}

bool Layout::may_name_a_file(std::string_view name) const {
  if (alone_) return std::ranges::count(files_, name, &FileLayout::name) > 0;
  return name.ends_with(safetensors_suffix) && (name.starts_with(text("model", rank_infix)) ||
                                                name.starts_with(text(shared_stem, rank_infix)));
}

}  // namespace headrace
