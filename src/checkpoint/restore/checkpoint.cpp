#include "headrace/checkpoint.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "checkpoint/repository/step_reading.h"
#include "checkpoint/restore/checksummed_file.h"
#include "checkpoint/restore/reader.h"
#include "core/fail.h"
#include "transfer/overlap.h"

namespace headrace {
namespace {

bool lists(const Ranks& ranks, int rank) { return std::ranges::count(ranks, rank) > 0; }

struct ByStorage {
  bool operator()(const TensorRecord* a, const TensorRecord* b) const {
    return std::tie(a->pieces, a->dtype, a->shape) < std::tie(b->pieces, b->dtype, b->shape);
  }
};

}  // namespace

struct Checkpoint::Impl {
  explicit Impl(const Path& path)
      : folder(open_step(path)), manifest(manifest_in(*folder)), files(manifest.files.size()) {
    for (const EntryRecord& entry : manifest.entries) entries.emplace(entry.name, &entry);
    for (std::size_t i = 0; is_open_whole() && i < files.size(); ++i) {
      // A failure comes again, and is thrown, if the file is needed.
      std::ignore = attempt([&] { files[i].emplace(*folder, manifest.files[i]); });
    }
    check_files_without_tensors();
  }

  [[nodiscard]] bool is_open_whole() const noexcept { return files.size() <= most_open_files; }

  const StoredFile& file(std::size_t index) {
    std::optional<StoredFile>& slot = files[index];
    StoredFile& opened = slot ? *slot : slot.emplace(*folder, manifest.files[index]);
    opened.check_outline();
    return opened;
  }

  // No entry leads to these, so nothing else would read them.
  void check_files_without_tensors() {
    for (std::size_t i = 0; i < files.size(); ++i) {
      const FileRecord& record = manifest.files[i];
      if (record.header_bytes > 0 && record.data_bytes > 0) continue;
      file(i).read_in_order([](std::string_view) {});
      files[i].reset();
    }
  }

  std::size_t id_of(const TensorRecord& tensor) {
    const std::size_t id =
        tensor.pieces.empty() ? by_id.size() : ids.try_emplace(&tensor, by_id.size()).first->second;
    if (id == by_id.size()) by_id.push_back(&tensor);
    return id;
  }

  // Within one rank's entry, bytes are shared only by tied tensors. Otherwise a small file could
  // ask for any amount of memory.
  void check_pieces(const EntryRecord& entry, const std::vector<StoredTensor>& tensors) {
    std::set<std::size_t> seen;
    std::set<std::pair<std::size_t, std::uint64_t>> places;
    for (const StoredTensor& tensor : tensors) {
      if (!seen.insert(tensor.id).second) continue;
      for (const StoredPiece& piece : by_id[tensor.id]->pieces) {
        if (is_open_whole()) file(piece.file);
        if (!places.emplace(piece.file, piece.offset).second) {
          blame(folder->path() / manifest_name,
                Error(Kind::damaged, text("tensor '", tensor.name, "' of entry '", entry.name,
                                          "' overlaps another")));
        }
      }
    }
  }

  [[nodiscard]] const TensorRecord& record_of(std::size_t id) const {
    if (id >= by_id.size()) fail(Kind::invalid, "no entry gave the tensor id ", id);
    return *by_id[id];
  }

  std::unique_ptr<Folder> folder;
  Manifest manifest;
  std::vector<std::optional<StoredFile>> files;
  std::unordered_map<std::string_view, const EntryRecord*> entries;
  std::map<const TensorRecord*, std::size_t, ByStorage> ids;
  std::vector<const TensorRecord*> by_id;
};

Checkpoint::Checkpoint(const std::filesystem::path& folder)
    : impl_(std::make_unique<Impl>(folder)) {}

Checkpoint::~Checkpoint() = default;

std::int64_t Checkpoint::step() const noexcept { return impl_->manifest.summary.step; }

int Checkpoint::ranks() const noexcept { return impl_->manifest.summary.ranks; }

const Metrics& Checkpoint::metrics() const noexcept { return impl_->manifest.summary.metrics; }

std::vector<std::string> Checkpoint::entry_names() const {
  std::vector<std::string> names;
  for (const EntryRecord& entry : impl_->manifest.entries) names.push_back(entry.name);
  return names;
}

int Checkpoint::first_rank_with(const std::string& name) const {
  const auto found = impl_->entries.find(name);
  if (found == impl_->entries.end()) return 0;
  int first = ranks();
  const auto note = [&](const auto& record) {
    first = std::min(first, record.ranks.empty() ? 0 : std::ranges::min(record.ranks));
  };
  std::ranges::for_each(found->second->trees, note);
  if (found->second->trees.empty()) std::ranges::for_each(found->second->tensors, note);
  return first == ranks() ? 0 : first;
}

std::optional<Checkpoint::StoredEntry> Checkpoint::entry(const std::string& name, int rank,
                                                         bool compared) {
  if (rank < 0 || rank >= ranks()) {
    fail(Kind::invalid, "step ", step(), " has no rank ", rank, ": it was saved by ", ranks());
  }
  const auto found = impl_->entries.find(name);
  if (found == impl_->entries.end()) return std::nullopt;
  const EntryRecord& record = *found->second;

  StoredEntry entry;
  const TreeRecord* own_tree = nullptr;
  for (const TreeRecord& tree : record.trees) {
    if (lists(tree.ranks, rank) || (tree.ranks.empty() && own_tree == nullptr)) own_tree = &tree;
  }
  if (own_tree != nullptr) entry.tree = own_tree->json;
  for (const TreeRecord& tree : record.trees) {
    if (compared && &tree != own_tree) entry.other_trees.push_back(tree.json);
  }

  std::set<std::string_view> own;
  std::set<std::string_view> seen;
  std::set<std::string_view> varied;
  for (const TensorRecord& tensor : record.tensors) {
    if (lists(tensor.ranks, rank)) own.insert(tensor.name);
    if (ranks() > 1 && !seen.insert(tensor.name).second) varied.insert(tensor.name);
  }
  entry.per_rank = record.trees.size() > 1 || !varied.empty();
  for (const TensorRecord& tensor : record.tensors) {
    if (tensor.ranks.empty() ? !own.contains(tensor.name) : lists(tensor.ranks, rank)) {
      entry.tensors.push_back({tensor.name, tensor.dtype, tensor.shape, impl_->id_of(tensor),
                               varied.contains(tensor.name)});
    }
  }
  const bool has_anything = !record.trees.empty() || !record.tensors.empty();
  if (has_anything && own_tree == nullptr && entry.tensors.empty()) return std::nullopt;
  impl_->check_pieces(record, entry.tensors);
  return entry;
}

std::optional<std::string> Checkpoint::misfit(const Target& target) const {
  const TensorRecord& record = impl_->record_of(target.id);
  const Tensor& tensor = target.tensor;
  tensor.validate();
  const Dims& shape = target.portion ? target.portion->whole : tensor.shape;
  if (tensor.dtype != record.dtype || shape != record.shape) {
    return text("is ", describe(tensor.dtype, shape), ", but was saved as ",
                describe(record.dtype, record.shape));
  }
  if (target.portion && tensor.bytes() > 0 && !target.portion->holds(tensor.shape))
    return "has a box that is not within it";
  if (overlaps_itself(tensor)) return "cannot be filled, since its elements overlap each other";
  return std::nullopt;
}

void Checkpoint::read(std::span<const Target> targets, std::span<const Stream> streams,
                      std::optional<std::size_t> memory_budget) {
  std::map<std::size_t, std::vector<Excerpt>> by_file;
  for (const Target& target : targets) {
    const TensorRecord& record = impl_->record_of(target.id);
    if (const auto why = misfit(target)) fail(Kind::mismatch, "'", record.name, "' ", *why);
    if (target.tensor.bytes() == 0) continue;
    const Dims origin = target.portion ? target.portion->origin : Dims(record.shape.size());
    for (const StoredPiece& piece : record.pieces) {
      if (auto excerpt = Excerpt::of(piece, target.tensor, origin))
        by_file[piece.file].push_back(std::move(*excerpt));
    }
  }

  for (auto next = by_file.begin(); next != by_file.end();) {
    const auto first = next;
    std::vector<Wanted> wanted;
    for (std::size_t opened = 0; opened < most_open_files && next != by_file.end();
         ++opened, ++next) {
      for (const Excerpt& excerpt : next->second)
        wanted.push_back({&impl_->file(next->first), &excerpt});
    }
    read_into_place(wanted, streams, memory_budget);
    for (auto each = first; each != next && !impl_->is_open_whole(); ++each)
      impl_->files[each->first].reset();
  }
}

}  // namespace headrace
