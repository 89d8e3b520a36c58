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

// Each file costs a sync, so the entries beyond this number share one file.
constexpr std::size_t max_own_files = 16;
constexpr std::string_view shared_stem = "state";
constexpr std::string_view rank_infix = "-rank";

// Only lower-case names are used, because some file systems ignore case.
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

// Returns whether two tensors of this shape are the same box of a whole tensor. A manifest lets
// them share bytes only if they are.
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
  // The bytes that this process holds of the current tensor.
  std::size_t held = 0;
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

SavePlan::SavePlan(State state, bool alone) : alone_(alone), entries_(state.size()) {
  refuse_repeated_entries(state);
  std::size_t count = 0;
  for (const Entry& entry : state) count += entry.tensors.size();
  items_.reserve(count);
  ByAddress by_address(count);
  // The model goes first, so that its file has all its weights, whatever they are tied to.
  const auto model = std::ranges::find(state, "model", &Entry::name);
  if (model != state.end()) {
    entries_[static_cast<std::size_t>(model - state.begin())] = add(std::move(*model), by_address);
  }
  for (auto entry = state.begin(); entry != state.end(); ++entry) {
    if (entry == model) continue;
    entries_[static_cast<std::size_t>(entry - state.begin())] = add(std::move(*entry), by_address);
  }
  // Every checkpoint has a tensor file, which identifies the folder if its manifest is lost.
  if (files_.empty()) file_named(shared_stem);
  make_keys_unique();
}

std::size_t SavePlan::file_named(std::string_view stem) {
  const std::string name = std::string(stem).append(safetensors_suffix);
  const auto index =
      static_cast<std::size_t>(std::ranges::find(files_, name, &FileLayout::name) - files_.begin());
  if (index == files_.size()) files_.push_back({name});
  return index;
}

SavePlan::PlannedEntry SavePlan::add(Entry entry, ByAddress& by_address) {
  check_tensors(entry, alone_);
  const bool has_own_file =
      entry.name == "model" || (alone_ && can_name_a_file(entry.name) && !is_bare_tensor(entry) &&
                                files_.size() < max_own_files);
  std::optional<std::size_t> own_file;
  std::optional<std::size_t> shared_file;
  PlannedEntry named{entry.name, std::move(entry.tree)};
  // The vector must not grow, because `by_address` points into it.
  named.tensors.reserve(entry.tensors.size());

  for (NamedTensor& each : entry.tensors) {
    Tensor& tensor = each.tensor;
    if (auto owner = std::move(tensor.owner);
        owner && (owners_.empty() || owners_.back() != owner)) {
      owners_.push_back(std::move(owner));
    }
    const auto [first, last] = by_address.equal_range(tensor.data);
    const auto tie = std::find_if(first, last, [&](const auto& other) {
      return is_same_view(items_[other.second->item].tensor, tensor) &&
             is_same_box(other.second->portion, each.portion, tensor.shape);
    });
    if (tie != last) {
      const std::size_t index = tie->second->item;
      if (!each.fenced) items_[index].deadline = CopyDeadline::at_call;
      if (each.parameter) items_[index].parameter = true;
      named.tensors.push_back({std::move(each.name), index, std::move(each.portion)});
      continue;
    }
    // A long value is no weight, and tools that open an entry's own file would take it for one.
    const bool in_own_file = has_own_file && !each.name.starts_with(data_prefix);
    std::optional<std::size_t>& file = in_own_file ? own_file : shared_file;
    if (!file) file = file_named(in_own_file ? entry.name : shared_stem);
    std::string key = each.name.empty() ? entry.name : each.name;
    if (!in_own_file && !each.name.empty()) key.insert(0, entry.name + ".");
    const bool sole = each.portion && each.portion->sole;
    named.tensors.push_back({std::move(each.name), items_.size(), std::move(each.portion)});
    if (tensor.bytes() > 0) by_address.emplace(tensor.data, &named.tensors.back());
    items_.push_back({std::move(tensor), std::move(key),
                      each.fenced ? CopyDeadline::by_fence : CopyDeadline::at_call, *file,
                      items_.size(), sole});
    items_.back().guard = each.guard;
    items_.back().parameter = each.parameter;
  }
  return named;
}

std::string SavePlan::path_of(std::size_t index) const {
  for (const PlannedEntry& entry : entries_) {
    const auto found = std::ranges::find(entry.tensors, index, &PlannedTensor::item);
    if (found == entry.tensors.end()) continue;
    return found->name.empty() ? entry.entry : text(entry.entry, ".", found->name);
  }
  return items_[index].key;
}

void SavePlan::make_keys_unique() {
  std::vector<std::unordered_set<std::string_view>> taken(files_.size(), {metadata_key});
  for (std::size_t i = 0; i < items_.size(); ++i) {
    std::string& key = items_[i].key;
    while (!taken[items_[i].file].insert(key).second) key += "#" + std::to_string(i);
  }
}

void SavePlan::spread_over(std::size_t writers, std::size_t smallest_bytes,
                           const std::map<std::string, std::string>& attached) {
  struct Split {
    std::size_t bytes = 0;
    std::size_t placed = 0;
    std::map<std::size_t, std::size_t> files{};  // The file of each part that has been begun.
  };
  std::vector<Split> splits(files_.size());
  std::size_t total = 0;
  for (const WriteItem& item : items_) {
    splits[item.file].bytes += item.tensor.bytes();
    total += item.tensor.bytes();
  }
  is_spread_ = total >= smallest_bytes;
  if (!is_spread_) return;
  for (WriteItem& item : items_) {
    auto& [bytes, placed, files] = splits[item.file];
    const std::size_t parts =
        std::min((bytes * writers + total - 1) / total, bytes / smallest_bytes);
    if (parts < 2 || files_[item.file].name == "model.safetensors") continue;
    // A tensor goes to the part that its middle falls in.
    const std::size_t part =
        std::min((placed + (item.tensor.bytes() / 2)) * parts / bytes, parts - 1);
    placed += item.tensor.bytes();
    const auto [found, is_new] = files.try_emplace(part, item.file);
    if (is_new && files.size() > 1) {
      const std::string& name = files_[item.file].name;
      const std::string stem = text(name.substr(0, name.find('.')), ".", files.size());
      if (!attached.contains(text(stem, safetensors_suffix))) found->second = file_named(stem);
    }
    item.file = found->second;
  }
}

void SavePlan::arrange() {
  const auto place = [](const WriteItem* item) {
    const std::size_t order = packing_order(item->tensor);
    return std::tuple(order, (item->deadline == CopyDeadline::at_call) != (order > 0), item);
  };
  std::vector<WriteItem*> order;
  order.reserve(items_.size());
  for (WriteItem& item : items_) order.push_back(&item);
  std::ranges::sort(order, {}, place);
  for (WriteItem* item : order) {
    FileLayout& file = files_[item->file];
    item->begin = file.bytes;
    item->end = file.bytes += item->tensor.bytes();
    file.tensors.push_back(item);
  }
}

std::vector<FileRange> SavePlan::ranges(std::size_t chunk_bytes, std::size_t block_bytes) const {
  std::vector<FileRange> ranges;
  for (std::size_t file = 0; file < files_.size(); ++file) {
    for (std::size_t begin = 0; begin < files_[file].bytes; begin += chunk_bytes) {
      const std::size_t end = std::min(begin + chunk_bytes, files_[file].bytes);
      bool at_call = false;
      for_each_in(file, begin, end, [&](const WriteItem& item, std::size_t, std::size_t) {
        at_call = at_call || item.deadline == CopyDeadline::at_call;
      });
      if (begin > 0 && ranges.back().at_call == at_call &&
          end - ranges.back().begin <= block_bytes) {
        ranges.back().end = end;
      } else {
        ranges.push_back({file, begin, end, at_call});
      }
    }
  }
  if (is_spread_) {
    std::ranges::stable_sort(ranges, {}, [this](const FileRange& range) {
      return static_cast<double>(range.begin) / static_cast<double>(files_[range.file].bytes);
    });
  }
  return ranges;
}

std::string_view FileLayout::stem() const {
  return std::string_view(name).substr(0, name.size() - safetensors_suffix.size());
}

std::string SavePlan::rank_suffix(int rank, bool is_shared) {
  return text(rank_infix, rank, is_shared ? "-shared" : "");
}

SavePlan SavePlan::select(std::span<const Selection> files, Owners owners) const {
  SavePlan chosen;
  chosen.owners_ = std::move(owners);
  for (const auto& [name, positions] : files) {
    for (const std::size_t position : positions)
      chosen.items_.emplace_back(items_[position]).file = chosen.files_.size();
    chosen.files_.push_back({name});
  }
  return chosen;
}

SavePlan SavePlan::subset(std::span<const std::size_t> indices, std::string_view suffix,
                          Owners owners) const {
  SavePlan part;
  part.owners_ = std::move(owners);
  std::vector<std::string> stems;
  stems.reserve(files_.size());
  for (const FileLayout& file : files_) stems.push_back(text(file.stem(), suffix));
  for (const std::size_t index : indices) {
    WriteItem& item = part.items_.emplace_back(items_[index]);
    item.file = part.file_named(stems[item.file]);
  }
  if (items_.empty() && suffix == rank_suffix(0, false)) part.file_named(stems.front());
  return part;
}

bool SavePlan::may_name_a_file(std::string_view name) const {
  if (alone_) return std::ranges::count(files_, name, &FileLayout::name) > 0;
  return name.ends_with(safetensors_suffix) && (name.starts_with(text("model", rank_infix)) ||
                                                name.starts_with(text(shared_stem, rank_infix)));
}

}  // namespace headrace
