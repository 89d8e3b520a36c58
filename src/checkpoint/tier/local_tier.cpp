#include "checkpoint/tier/local_tier.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "base/errors.h"
#include "checkpoint/coordinator/serialization.h"
#include "checkpoint/format/metadata_file.h"
#include "checkpoint/repository/pins.h"
#include "checkpoint/save/stall.h"
#include "checkpoint/tier/node_discovery.h"
#include "trace/timeline.h"

namespace headrace {
namespace {

constexpr const char* opening_call = "the opening of the local tier";

struct Invitation {
  DirectoryKey key;
  std::string token;

  static auto fields(auto& self) { return std::tie(self.key, self.token); }
};

struct NodeReport {
  int leader = 0;
  std::vector<NodeStep> parts{};
  std::vector<std::string> earlier_folders{};

  static auto fields(auto& self) { return std::tie(self.leader, self.parts, self.earlier_folders); }
};

// What rank 0 sends for a commit. Only the leaders get the two texts.
struct NodeCommit {
  std::int64_t step = 0;
  std::int64_t sequence = 0;
  std::string manifest{};
  std::string metadata{};

  static auto fields(auto& self) {
    return std::tie(self.step, self.sequence, self.manifest, self.metadata);
  }
};

struct AfterCommit {
  NodeUpdate update;
  BacklogSize size;

  static auto fields(auto& self) { return std::tie(self.update, self.size); }
};

// On one node, the second rank to write a name fails. Nothing stops a rank of another node.
void refuse_repeated_names(const Manifest& manifest) {
  std::set<std::string_view> names;
  for (const FileRecord& file : manifest.files) {
    if (names.insert(file.name).second) continue;
    fail(Kind::invalid, "the ranks give different contents for '", file.name,
         "' in `files`; pass the same contents on every rank, or give each rank's file its own "
         "name");
  }
}

}  // namespace

Path checked_local_folder(const Path& directory, const CheckpointerOptions& options) {
  const std::string& given = options.local.native();
  if (given.find('\0') != std::string::npos || given.find(":/") < given.find('/'))
    fail(Kind::invalid, "`local` must be a folder on each node's own disk, not ", given);
  if (options.format != DirectoryFormat::steps)
    fail(Kind::invalid, "a trainer's directory cannot have a local tier; leave out `local`");
  const Path local = absolute(options.local).lexically_normal();
  const Path relative = local.lexically_relative(directory.lexically_normal());
  if (!relative.empty() && *relative.begin() != "..") {
    fail(Kind::invalid, "`local` is ", local.native(), ", which is within the directory ",
         directory.native(), "; give a folder on each node's own disk");
  }
  return local.has_filename() ? local : local.parent_path();
}

void refuse_trainer_options(const CommitOptions& options) {
  if (!options.unlisted_files.empty() || options.protected_step || !options.aliases.names.empty() ||
      !options.aliases.removed.empty()) {
    fail(Kind::invalid,
         "aliases, unlisted files and a protected step cannot be copied from a local tier; leave "
         "out `local`");
  }
}

LocalTier::LocalTier(Repository& directory, const CheckpointerOptions& options)
    : state_(directory, options) {}

// The nodes' locks come before the directory's. They are real locks, so they keep a second job on
// these nodes from taking an object store away from the first.
void LocalTier::become_writer(Coordinator& coordinator) try {
  const timeline::Span span("open local tier");
  Repository& directory = state_.directory;
  const Path& local = state_.options.local;
  const auto invite = [&](const std::vector<std::string>& requests) {
    DirectoryKey key = DirectoryKey::of(directory.root());
    if (key.identity.empty()) {
      directory.lock();
      DirectoryKey{key.name, random_name()}.store_in(directory.root());
      key = DirectoryKey::of(directory.root());
    }
    return std::vector(requests.size(), wire::encode(Invitation{key, random_name()}));
  };
  const auto invitation =
      wire::decode<Invitation>(coordinator.gather_scatter(opening_call, [] { return ""; }, invite));
  state_.key = invitation.key;
  const Path root = local / state_.key.name / state_.key.identity;
  const int leader = lowest_rank_sharing(root / NameFormat().private_folder(), invitation.token,
                                         coordinator, opening_call);

  const auto report = [&] {
    NodeReport own{leader};
    state_.node.open(root, leader == coordinator.rank());
    if (!state_.node.leads()) return wire::encode(own);
    own.parts = steps_on_node({root});
    for (const Path& folder : state_.key.earlier_folders_in(local))
      own.earlier_folders.push_back(folder);
    return wire::encode(own);
  };
  const auto record = [&](const std::vector<std::string>& reports) {
    std::vector<NodeStep> parts;
    state_.leaders.clear();
    for (const std::string& each : reports) {
      auto node = wire::decode<NodeReport>(each);
      state_.leaders.push_back(node.leader);
      std::ranges::move(node.parts, std::back_inserter(parts));
      for (const std::string& folder : node.earlier_folders) {
        directory.warnings().add_once(
            "earlier tier", text(folder, " holds steps of an earlier directory at ",
                                 directory.root().native(), ". They are never restored or deleted",
                                 ", so delete that folder on each node if you do not need them"));
      }
    }
    directory.lock();
    state_.backlog.reset(TierListing::of(directory.list(), parts, true));
    return std::vector(reports.size(), wire::encode(state_.backlog.size()));
  };
  state_.note(wire::decode<BacklogSize>(coordinator.gather_scatter(opening_call, report, record)));
  queue_.open(coordinator.another());
  is_writer_ = true;
} catch (...) {
  release(false);
  throw;
}

bool LocalTier::has_room(std::chrono::nanoseconds timeout, bool says_why) {
  constexpr std::chrono::nanoseconds poll = std::chrono::milliseconds(5);
  const auto start = std::chrono::steady_clock::now();
  for (;;) {
    if (state_.backlog_steps() < Backlog::limit || copy().done()) return true;
    if (says_why && warned_save_.exchange(saves_ + 1) != saves_ + 1) {
      state_.directory.warnings().add(text(
          "the save waits, because ", Backlog::limit, " steps in ", state_.options.local.native(),
          " await their copy to ", state_.directory.root().native(),
          ", and `keep` or a pin forbids skipping them; keep fewer steps, or save less often"));
      return false;
    }
    const auto left = timeout - (std::chrono::steady_clock::now() - start);
    if (left.count() <= 0) return false;
    std::ignore = copy().settle_for(std::min(poll, left));
  }
}

void LocalTier::admit(std::int64_t step, const std::exception_ptr& failure,
                      Coordinator& coordinator, const std::string& call) {
  const auto must_wait = [&] {
    return coordinator.rank() == 0 && (queue_.is_hopeless() || state_.backlog.holds_up(step));
  };
  bool waits = coordinator.check_all(call, failure, is_writer_ && must_wait());
  if (!is_writer_) {
    become_writer(coordinator);
    const auto refusal = attempt([&] {
      if (coordinator.rank() == 0)
        state_.directory.history().check_save(step, state_.backlog.listing().merged());
    });
    if (const auto any =
            attempt([&] { waits = coordinator.check_all(call, refusal, must_wait()); })) {
      release(false);
      std::rethrow_exception(any);
    }
  }
  if (!waits) return;
  queue_.push(saves_);
  stall_host(copy(), copy_stall);
  coordinator.check_all(call, attempt([&] { report(); }));
}

void LocalTier::check_save(std::int64_t step) {
  state_.directory.history().check_save(step, state_.backlog.listing().merged());
  state_.backlog.begin_save(step, saves_ + 1);
}

void LocalTier::save_started(const Task& committed, std::shared_ptr<TerminationDelay> delay) {
  queue_.push(++saves_, committed, std::move(delay));
}

void LocalTier::save_refused() noexcept {
  if (saves_ == 0 && !copy().state()) release(false);
}

Path LocalTier::make_folders(std::int64_t step, const std::function<void()>& ready,
                             Coordinator& coordinator, const std::string& call) {
  const auto begin = [&] {
    ready();
    return state_.node.begin(step).native();
  };
  const auto tell_followers = [&](const std::vector<std::string>& folders) {
    std::vector<std::string> replies;
    replies.reserve(folders.size());
    for (const int leader : state_.leaders)
      replies.push_back(folders[static_cast<std::size_t>(leader)]);
    return replies;
  };
  return state_.node.root() / coordinator.gather_scatter(call, begin, tell_followers);
}

std::int64_t LocalTier::place(Manifest manifest) {
  refuse_repeated_names(manifest);
  state_.directory.place(manifest.summary, state_.backlog.listing().merged());
  std::string metadata = extract_metadata_file(manifest).value_or("");
  placed_ = {manifest.summary, to_text(manifest), std::move(metadata)};
  return manifest.summary.sequence;
}

std::exception_ptr LocalTier::commit(const Path& folder, Coordinator& coordinator,
                                     const std::string& call) {
  const timeline::Span span("commit");
  const Placed placed = std::exchange(placed_, {});
  const auto send_manifest = [&](std::vector<std::string> replies) {
    const auto& [summary, manifest, metadata] = placed;
    for (int rank = 0; std::string& reply : replies) {
      const bool leads = state_.leaders[static_cast<std::size_t>(rank)] == rank;
      reply = wire::encode(
          NodeCommit{summary.step, summary.sequence, leads ? manifest : "", leads ? metadata : ""});
      ++rank;
    }
    return replies;
  };
  const auto own =
      wire::decode<NodeCommit>(coordinator.gather_scatter(call, [] { return ""; }, send_manifest));

  const auto commit_on_node = [&] {
    state_.node.commit(folder, own.step, own.manifest, own.metadata);
    return wire::encode(state_.node.pinned_steps());
  };
  const auto record = [&](const std::vector<std::string>& pins) {
    state_.directory.history().committed(placed.summary);
    NodeUpdate update = state_.backlog.add(
        {std::make_shared<StepMetadata>(placed.summary), path_of(own.step)}, union_of_pins(pins));
    return std::vector(pins.size(),
                       wire::encode(AfterCommit{std::move(update), state_.backlog.size()}));
  };
  const auto after =
      wire::decode<AfterCommit>(coordinator.gather_scatter(call, commit_on_node, record));
  state_.note(after.size);
  auto failure = attempt([&] {
    state_.node.mark(StepMark::committed, own.sequence);
    state_.node.apply(after.update);
  });
  // A save ends only once its node lists it. A rank that fails now fails the next call.
  std::ignore = attempt([&] { coordinator.check_all(call); });
  return failure;
}

void LocalTier::restored(const TierReader& reader, bool may_write, Coordinator& coordinator) {
  {
    const std::scoped_lock lock(findings_mutex_);
    findings_ = reader.findings();
  }
  for (const auto& [sequence, damage] : reader.rejected()) state_.backlog.found_damaged(sequence);
  state_.accepts_directory = is_writer_.load();
  if (!reader.findings().has_backlog) return;
  // One rank may have closed its checkpointer before another.
  if (coordinator.check_all(opening_call, {}, is_writer_ || !may_write)) return;
  try {
    become_writer(coordinator);
  } catch (const Error& error) {
    // The state has been restored. The first save tries again, and fails if this lasts.
    state_.directory.warnings().add(text("the steps in ", state_.options.local.native(),
                                         " that await a copy stay there for now: ", error.what()));
    return;
  }
  queue_.push(saves_);
}

bool LocalTier::finish_copy(std::chrono::nanoseconds timeout) {
  if (!copy().settle_for(timeout)) return false;
  if (!is_retrying_.exchange(true)) queue_.request();
  if (!queue_.await_request(timeout) || !copy().settle_for(timeout)) return false;
  is_retrying_ = false;
  return true;
}

void LocalTier::report() {
  queue_.raise_failed_step();
  queue_.raise_failure();
}

void LocalTier::release(bool retries) noexcept {
  stall_host(copy(), copy_stall);
  if (retries) std::ignore = attempt([&] { queue_.request(); });
  queue_.close();
  is_writer_ = false;
  state_.node.close();
  state_.directory.unlock();
}

std::vector<StepInfo> LocalTier::list() const {
  return list_with_node(state_.directory, state_.options.local, findings());
}

std::vector<StepInfo> LocalTier::list_on_node() const {
  if (is_writer_) return Catalog(state_.node.root(), NameFormat()).list();
  const DirectoryKey key = DirectoryKey::of(state_.directory.root());
  if (key.identity.empty()) return {};
  return Catalog(state_.options.local / key.name / key.identity, NameFormat()).list();
}

TierReader::Findings LocalTier::findings() const {
  if (owner_process_.inherited()) return {};  // A forked child may not take its parent's mutex.
  const std::scoped_lock lock(findings_mutex_);
  return findings_;
}

bool LocalTier::is_uncopied(std::int64_t step) const {
  std::int64_t sequence = 0;
  if (attempt([&] { sequence = summary_of(path_of(step)).sequence; })) return false;
  const Path root = state_.node.root();
  const auto has = [&](StepMark mark) {
    return storage_for(root).exists(mark_path(root, mark, sequence));
  };
  return !has(StepMark::copied) && !has(StepMark::damaged) &&
         std::ranges::count(findings().lost, sequence) == 0;
}

// A step that awaits its copy is pinned on the node, and the copy moves the pin to the directory.
void LocalTier::pin(std::int64_t step) {
  const bool on_node =
      is_writer_ && is_uncopied(step) && add_pin(path_of(step)) && is_uncopied(step);
  if (on_node) return queue_.request(step);  // The copy may have skipped it.
  const auto failure = attempt([&] { state_.directory.pin(step); });
  if (is_writer_) remove_pin(path_of(step));
  if (failure) std::rethrow_exception(failure);
}

void LocalTier::unpin(std::int64_t step) {
  if (is_writer_) {
    const std::scoped_lock lock(state_.pin_mutex);
    remove_pin(path_of(step));
  }
  state_.directory.unpin(step);
}

void LocalTier::remove(std::int64_t step, int rank) {
  stall_host(copy(), copy_stall);
  const std::scoped_lock no_round(state_.round_mutex);
  {
    const std::scoped_lock lock(findings_mutex_);
    std::erase_if(findings_.uncopied, [&](const NodeStep& each) { return each.step == step; });
  }
  Repository& directory = state_.directory;
  if (!is_writer_ && rank != 0) return;
  NodeRepository until_return;
  if (!is_writer_) {
    const DirectoryKey key = DirectoryKey::of(directory.root());
    const Path root = state_.options.local / key.name / key.identity;
    if (!key.identity.empty() && storage_for(root).exists(root)) until_return.open(root, true);
  }
  const bool was_on_node = (is_writer_ ? state_.node : until_return).remove(step);
  if (rank != 0) return;
  if (!was_on_node || std::ranges::count(directory.list(), step, &StepInfo::step) > 0)
    directory.remove(step);
  state_.backlog.forget(step);
}

}  // namespace headrace
