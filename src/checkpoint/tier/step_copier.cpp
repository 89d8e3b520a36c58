#include "checkpoint/tier/step_copier.h"

#include <algorithm>
#include <cerrno>
#include <map>
#include <utility>

#include "base/errors.h"
#include "checkpoint/coordinator/serialization.h"
#include "checkpoint/tier/file_copy.h"
#include "storage/mount.h"
#include "trace/timeline.h"

namespace headrace {
namespace {

constexpr const char* copy_call = "the copy from the local tier";

void await_folder_of_rank_zero(const Path& folder, const Path& there,
                               std::chrono::nanoseconds timeout) {
  const auto is_visible = [&] { return storage_for(folder).type(folder) == FileType::directory; };
  if (await_visible(is_visible, visibility_limit(folder == there, timeout))) return;
  throw Error(
      Kind::storage,
      text("the ranks cannot see the same directory: rank 0 has made ", there.native(),
           ", but there is no ", folder.native(), "; only `local` may be on a disk of each node"),
      ENOENT);
}

}  // namespace

std::set<std::int64_t> union_of_pins(const std::vector<std::string>& reports) {
  std::set<std::int64_t> pinned;
  for (const std::string& each : reports) {
    for (const std::int64_t step : wire::decode<std::vector<std::int64_t>>(each))
      pinned.insert(step);
  }
  return pinned;
}

void TierState::note(BacklogSize size) {
  const std::scoped_lock lock(size_mutex_);
  if (size.version > size_.version) size_ = size;
}

std::size_t TierState::backlog_steps() const {
  const std::scoped_lock lock(size_mutex_);
  return size_.steps;
}

struct StepCopier::CopyOrder {
  NodeUpdate update{};
  BacklogSize size{};
  bool has_uncopied = false;
  CheckpointId id{};     // The step to copy. Its sequence is 0 if there is none.
  std::string root{};    // The directory's path on rank 0.
  std::string folder{};  // The temporary folder within that.

  static auto fields(auto& self) {
    return std::tie(self.update, self.size, self.has_uncopied, self.id.sequence, self.id.step,
                    self.root, self.folder);
  }
};

// What a node has of the step. Only its leader reports anything.
struct StepCopier::Holdings {
  bool has_manifest = false;
  std::size_t file_count = 0;
  std::vector<std::size_t> files{};
  std::vector<FileRecord> records{};  // These have no checksums.

  static auto fields(auto& self) {
    return std::tie(self.has_manifest, self.file_count, self.files, self.records);
  }
};

// What one rank is to do.
struct StepCopier::Share {
  std::vector<FileOrder> files{};
  bool sends_manifest = false;

  static auto fields(auto& self) { return std::tie(self.files, self.sends_manifest); }
};

StepCopier::StepCopier(TierState& state, Coordinator& coordinator, UnobservedFailures& damage)
    : state_(state),
      coordinator_(coordinator),
      damage_(damage),
      catalog_(state.directory.root(), state.directory.names()) {
  coordinator_.allow_slow_work();
}

bool StepCopier::catch_up(std::uint64_t save) try {
  for (;;) {
    const CopyOrder order = agree_on_order(save);
    if (order.id.sequence == 0) return order.has_uncopied;
    try {
      copy(order);
    } catch (const Error& error) {
      if (error.kind() != Kind::damaged) throw;
      state_.backlog.found_damaged(order.id.sequence);
      damage_.add(std::make_exception_ptr(Error(
          Kind::damaged,
          text("step ", order.id.step, " was not copied to ", state_.directory.root().native(),
               ": ", error.what(), "; check the local disk, and save again"))));
      coordinator_.run_all(copy_call, [&] {
        state_.node.mark(StepMark::damaged, order.id.sequence);
        if (coordinator_.rank() == 0) state_.directory.collect_garbage();
      });
    }
  }
} catch (...) {
  state_.backlog.end_copy();
  throw;
}

StepCopier::CopyOrder StepCopier::agree_on_order(std::uint64_t save) {
  std::unique_lock pin_lock(state_.pin_mutex, std::defer_lock);
  const auto report = [&] {
    pin_lock.lock();
    const std::vector<std::int64_t> pinned = state_.node.pinned_steps();
    if (pinned.empty()) pin_lock.unlock();
    return wire::encode(pinned);
  };
  const auto decide = [&](const std::vector<std::string>& reports) {
    return std::vector(reports.size(), wire::encode(decide_order(save, union_of_pins(reports))));
  };
  auto order = wire::decode<CopyOrder>(coordinator_.gather_scatter(copy_call, report, decide));
  state_.note(order.size);
  coordinator_.run_all(copy_call, [&] {
    state_.node.apply(order.update);
    pin_lock = {};
    state_.node.collect_garbage();
  });
  return order;
}

StepCopier::CopyOrder StepCopier::decide_order(std::uint64_t save,
                                               const std::set<std::int64_t>& pinned) {
  Repository& directory = state_.directory;
  std::optional<LocalStep> next = state_.backlog.choose(save, pinned);
  if (next) {
    const CachedLookups scope;
    directory.lock();
    state_.key.store_in(directory.root());
    // A commit that was reported as failed may be there.
    list_directory();
    next = state_.backlog.choose(save, pinned);
  }
  std::vector<std::int64_t> moved = move_pins(pinned);
  CopyOrder order{state_.backlog.drop_copied(), state_.backlog.size(),
                  state_.backlog.has_uncopied()};
  order.update.unpinned = std::move(moved);
  if (!next) return order;
  parts_.begin(*next, state_.backlog.listing().stored,
               {state_.options.keep, state_.options.overwrite});
  order.id = next->summary->id();
  order.root = directory.root();
  order.folder = directory.begin(next->step()).lexically_relative(directory.root());
  return order;
}

// Pins in the directory those of the steps that it has, and returns them.
std::vector<std::int64_t> StepCopier::move_pins(const std::set<std::int64_t>& pinned) const {
  const TierListing listing = pinned.empty() ? TierListing() : state_.backlog.listing();
  std::vector<std::int64_t> moved;
  for (const std::int64_t step : pinned) {
    if (listing.stored_as(step) == nullptr) continue;
    state_.directory.pin(step);
    moved.push_back(step);
  }
  return moved;
}

// Records what the directory holds, and throws if another job has committed there.
void StepCopier::list_directory() {
  const bool accepts = state_.accepts_directory;
  std::vector<StepInfo> stored = catalog_.list();
  TierListing known = state_.backlog.listing();
  const std::int64_t newest = newest_sequence(stored);
  if (!accepts && newest > newest_sequence(known.stored) && known.find(newest) == nullptr) {
    throw Error(Kind::storage,
                text("another job has committed step ", stored.back().step, " to ",
                     state_.directory.root().native(),
                     " since this one last did; stop one of the two and restore again, or save to "
                     "another directory"),
                EBUSY);
  }
  state_.backlog.set_stored(std::move(stored));
  if (accepts) state_.accepts_directory = false;
}

StepCopier::Holdings StepCopier::holdings(const CopyOrder& order) const {
  const Path folder = state_.node.path_of(order.id.step);
  if (!state_.node.leads() || !storage_for(folder).exists(folder)) return {};
  const Manifest manifest = manifest_in(*open_step(folder));
  if (manifest.summary.sequence != order.id.sequence) return {};
  const std::vector<std::string> names = storage_for(folder).list(folder);
  const std::set<std::string_view> present(names.begin(), names.end());
  Holdings held{true, manifest.files.size()};
  for (std::size_t i = 0; i < manifest.files.size(); ++i) {
    if (!present.contains(manifest.files[i].name)) continue;
    held.files.push_back(i);
    held.records.push_back(manifest.files[i]);
    held.records.back().checksums = {};
  }
  return held;
}

// Gives each file, the largest first, to the rank of its node that has the least to copy.
std::vector<std::string> StepCopier::share_out(const CopyOrder& order,
                                               const std::vector<std::string>& reports) {
  const auto scope = CachedLookups::of_any_age();
  using Load = std::pair<std::uint64_t, std::size_t>;  // A rank's bytes, and the rank.
  std::map<std::size_t, std::set<Load>> nodes;
  for (std::size_t rank = 0; rank < reports.size(); ++rank)
    nodes[static_cast<std::size_t>(state_.leaders[rank])].emplace(0, rank);

  std::vector<Share> shares(reports.size());
  std::optional<std::size_t> file_count;
  std::set<std::size_t> given;
  for (auto& [leader, loads] : nodes) {
    const auto held = wire::decode<Holdings>(reports[leader]);
    shares[leader].sends_manifest = held.has_manifest && !file_count;
    if (held.has_manifest) file_count = held.file_count;
    std::multimap<std::uint64_t, FileOrder, std::greater<>> by_size;
    for (std::size_t i = 0; i < held.files.size(); ++i) {
      if (!given.insert(held.files[i]).second) continue;
      FileOrder file = parts_.order_for(held.files[i], held.records[i]);
      const bool is_read = file.same.empty() || file.checks_same;
      by_size.emplace(is_read ? held.records[i].data_bytes : 0, std::move(file));
    }
    for (const auto& [bytes, file] : by_size) {
      const auto [load, rank] = loads.extract(loads.begin()).value();
      shares[rank].files.push_back(file);
      loads.emplace(load + bytes + 1, rank);
    }
  }
  if (file_count != given.size()) {
    fail(Kind::damaged, "some of its files are no longer in ",
         state_.node.path_of(order.id.step).native(), " on any node");
  }
  std::vector<std::string> replies;
  replies.reserve(shares.size());
  for (const Share& share : shares) replies.push_back(wire::encode(share));
  return replies;
}

void StepCopier::copy(const CopyOrder& order) {
  const timeline::Span span("copy step");
  const std::string call = text("the copy of step ", order.id.step);
  const Path& root = state_.directory.root();
  const Path temporary = root / order.folder;
  const auto share = wire::decode<Share>(coordinator_.gather_scatter(
      call, [&] { return wire::encode(holdings(order)); },
      [&](const auto& reports) { return share_out(order, reports); }));

  const auto copy_share = [&] {
    const Path folder = state_.node.path_of(order.id.step);
    if (!share.files.empty()) {
      if (coordinator_.rank() != 0)
        await_folder_of_rank_zero(temporary, Path(order.root) / order.folder,
                                  state_.options.timeout);
      CheckpointSource source(folder);
      copy_files(source, share.files, root, temporary, state_.options.memory_budget,
                 state_.directory.warnings());
      storage_for(root).sync_folder(temporary);
    }
    return share.sends_manifest ? read_manifest(*open_step(folder)) : std::string();
  };
  std::optional<StepMetadata> committed;
  coordinator_.gather_scatter(call, copy_share, [&](const std::vector<std::string>& manifests) {
    committed = commit(order, *std::ranges::max_element(manifests, {}, &std::string::size));
    return std::vector(manifests.size(), std::string());
  });

  // The mark comes before the next look for pins, and `pin` does the opposite. So one of the two
  // takes a new pin to the directory.
  coordinator_.run_all(call, [&] {
    state_.node.mark(StepMark::copied, order.id.sequence);
    if (!committed) return;
    const auto scope = CachedLookups::of_any_age();
    if (newest_sequence(catalog_.list_again()) == committed->sequence)
      state_.directory.apply_aliases_and_retention(*committed, {});
    state_.directory.collect_garbage();
    state_.backlog.set_stored(catalog_.list_again());
  });
}

StepMetadata StepCopier::commit(const CopyOrder& order, const std::string& manifest) {
  const timeline::Span span("commit");
  const auto scope = CachedLookups::of_any_age();
  StepMetadata summary = parse_summary(manifest);
  list_directory();
  catalog_.forget(summary.step);
  state_.directory.publish(state_.directory.root() / order.folder, summary.step, manifest);
  list_directory();
  return summary;
}

}  // namespace headrace
