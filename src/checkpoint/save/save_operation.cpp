#include "checkpoint/save/save_operation.h"

#include <algorithm>
#include <cerrno>
#include <iterator>
#include <tuple>
#include <utility>

#include "base/errors.h"
#include "checkpoint/coordinator/serialization.h"
#include "checkpoint/format/metadata_file.h"
#include "checkpoint/format/weight_index.h"
#include "checkpoint/save/late_files.h"
#include "checkpoint/save/stall.h"
#include "storage/mount.h"
#include "trace/timeline.h"

namespace headrace {
namespace {

struct TemporaryPath {
  std::string root;
  std::string folder;  // Relative to `root`.

  static auto fields(auto& self) { return std::tie(self.root, self.folder); }
};

// What rank 0 tells the other ranks about a commit.
struct CommitReport {
  std::int64_t sequence = 0;
  std::uint64_t bytes = 0;
  std::uint64_t reused_bytes = 0;

  static auto fields(auto& self) { return std::tie(self.sequence, self.bytes, self.reused_bytes); }
};

void wait_until_visible(const Path& root, const TemporaryPath& made,
                        std::chrono::nanoseconds timeout) {
  const auto is_visible = [&] {
    return storage_for(root).type(root / made.folder) == FileType::directory;
  };
  if (await_visible(is_visible, visibility_limit(root == made.root, timeout))) return;
  throw Error(
      Kind::storage,
      text("the ranks cannot see the same directory: what rank 0 made in ", made.root,
           " is not in ", root.native(), "; give every rank a directory on a shared file system"),
      ENOENT);
}

}  // namespace

void validate_attachments(const std::map<std::string, std::string>& files, const SavePlan& plan,
                          bool alone, bool is_incremental) {
  for (const auto& [name, content] : files) {
    if (!is_plain_file_name(name)) {
      fail(Kind::invalid, "'", name,
           "' in `files` is not a plain file name; give a name without a folder");
    }
    if (name == manifest_name || (!alone && name == metadata_file_name) ||
        plan.may_name_a_file(name) || (is_incremental && PartName::of(name))) {
      fail(Kind::invalid, "'", name,
           "' in `files` is a name that the checkpoint itself needs; choose another");
    }
  }
}

SaveOperation::SaveOperation(std::int64_t step, SavePlan plan, SaveOptions given,
                             const SaveContext& context)
    : step_(step), context_(context), save_options_(std::move(given)) {
  if (!save_options_.stats) save_options_.stats = std::make_shared<SaveStats>();
  prepare_to_read(plan, save_options_.devices);
  if (context.coordinator.size() == 1) {
    unique_writer_.emplace(std::move(plan), FileSet::unique, writer_context(), std::nullopt);
    return;
  }
  replicas_.emplace(full_plan_.emplace(std::move(plan)), save_options_.devices,
                    context.options.memory_budget);
  std::vector<std::size_t> sole;
  for (const WriteItem& item : full_plan_->items()) {
    if (item.sole && item.tensor.bytes() > 0) sole.push_back(item.index);
  }
  const std::string suffix = SavePlan::rank_suffix(context.coordinator.rank(), false);
  unique_writer_.emplace(full_plan_->subset(sole, suffix, full_plan_->owners()), FileSet::unique,
                         writer_context(), 0);
  // No replicated tensor will be read from the caller's memory, so the full plan drops its
  // references. They would otherwise keep the write guards in place after the fence.
  if (replicas_->deadline() == CopyDeadline::any_time) full_plan_->take_owners();
}

StateWriter::Context SaveOperation::writer_context() const {
  return {context_.options, context_.resources, save_options_, context_.reuse,
          context_.coordinator.size()};
}

std::string SaveOperation::call() const { return text("the save of step ", step_); }

SaveOperation::Tasks SaveOperation::start() {
  termination_delay_.emplace();
  const auto self = shared_from_this();
  SaveResources& resources = context_.resources;
  const bool caller_waits = replicas_ && replicas_->deadline() == CopyDeadline::at_call;
  // The caller may be waiting for the comparison, so it has a stream of its own and never waits for
  // the deletion of old checkpoints.
  if (replicas_)
    replicas_assigned_ =
        submit(resources.dedup_stream(),
               {.run = [self] { self->assign_replicas(); }, .name = "compare replicas"});
  folder_made_ =
      submit(resources.committer, {.run = [self] { self->make_folder(); }, .name = "make folder"});
  unique_writer_->start(folder_, folder_made_, self);

  if (caller_waits) {
    replica_write_failure_ = attempt([this] { start_replica_writes(); });
  } else if (replicas_) {
    replica_writes_started_ =
        submit(resources.dedup_stream(),
               {.run = [self] { self->start_replica_writes(); }, .name = "start replica writes"});
  }

  const auto clean_up = [self] {
    self->unique_writer_->close_files();
    if (self->replica_writer_) self->replica_writer_->close_files();
    SaveTier* const tier = self->context_.tier;
    if (tier == nullptr && self->context_.coordinator.rank() != 0) return;
    const auto failure = attempt(
        [&] { tier != nullptr ? tier->clean_up() : self->context_.repository.collect_garbage(); });
    // A failed save has already reported an error. A second one would fail the process after the
    // program had handled the first.
    if (failure && self->committed_) std::rethrow_exception(failure);
    if (self->retention_failure_) std::rethrow_exception(self->retention_failure_);
  };
  const auto finish = [self] {
    const auto failure = attempt([&] { self->finish_save(); });
    self->record_for_reuse(!failure);
    if (failure) std::rethrow_exception(failure);
    self->stats().seconds = SaveStats::since(self->stats().start);
  };
  const Task committed = submit(resources.committer, {.run = finish, .name = "finish save"});
  termination_delay_->report_failure_of(committed);
  return {committed, submit(resources.committer, {.run = clean_up, .name = "delete old files"})};
}

void SaveOperation::record_for_reuse(bool is_committed) {
  if (context_.reuse == nullptr) return;
  unique_writer_->record(is_committed);
  if (replica_writer_) replica_writer_->record(is_committed);
  if (is_committed) context_.reuse->end_save();
}

std::vector<std::uint32_t> SaveOperation::claimed_replicas() const {
  std::vector<std::uint32_t> claimed;
  if (context_.reuse == nullptr) return claimed;
  const auto& known = context_.reuse->of(FileSet::shared).tensors;
  const std::string suffix = SavePlan::rank_suffix(context_.coordinator.rank(), true);
  for (std::uint32_t i = 0; const std::size_t index : replicas_->indices()) {
    const WriteItem& item = full_plan_->items()[index];
    const std::string stem = std::string(full_plan_->files()[item.file].stem()) + suffix;
    if (known.contains(identity_of(stem, item))) claimed.push_back(i);
    ++i;
  }
  return claimed;
}

void SaveOperation::assign_replicas() {
  const auto request = [this] {
    RankReplicas own = replicas_->replica_ids(*full_plan_, save_options_.files);
    own.claimed = claimed_replicas();
    return wire::encode(own);
  };
  assignments_ = wire::decode<std::vector<WriteAssignment>>(
      context_.coordinator.gather_scatter(call(), request, assign_writers));
}

void SaveOperation::start_replica_writes() {
  replicas_assigned_.settle();
  Owners owners = full_plan_->take_owners();
  replicas_assigned_.wait();
  std::vector<std::size_t> share;
  bool only_copies = true;
  for (std::size_t i = 0; const std::size_t index : replicas_->indices()) {
    if (assignments_[i++].writes == 0) continue;
    share.push_back(index);
    only_copies = only_copies && full_plan_->items()[index].deadline == CopyDeadline::any_time;
  }
  if (only_copies) owners.clear();
  owners.push_back(replicas_->copies());

  for (DeviceUse& use : save_options_.devices) {
    for (const WriteItem& item : full_plan_->items()) {
      if (item.sole && item.tensor.device == use.stream.device()) deduct(item.tensor, use);
    }
  }
  const std::string suffix = SavePlan::rank_suffix(context_.coordinator.rank(), true);
  replica_writer_.emplace(full_plan_->subset(share, suffix, std::move(owners)), FileSet::shared,
                          writer_context(), unique_writer_->staging_bytes());
  replica_writer_->start(folder_, folder_made_, shared_from_this());
}

void SaveOperation::make_folder() {
  replicas_assigned_.settle();
  if (context_.tier != nullptr) {
    const auto ready = [this] { replicas_assigned_.wait(); };
    folder_ = context_.tier->make_folders(step_, ready, context_.coordinator, call());
    return;
  }
  const auto decide = [this](const std::vector<std::string>& requests) {
    const Path folder = context_.repository.begin(step_);
    return std::vector(
        requests.size(),
        wire::encode(TemporaryPath{context_.repository.root(),
                                   folder.lexically_relative(context_.repository.root())}));
  };
  const auto request = [this] {
    replicas_assigned_.wait();
    return std::string();
  };
  const auto made =
      wire::decode<TemporaryPath>(context_.coordinator.gather_scatter(call(), request, decide));
  if (context_.coordinator.rank() != 0)
    wait_until_visible(context_.repository.root(), made, context_.options.timeout);
  folder_ = context_.repository.root() / made.folder;
}

bool SaveOperation::fence_ready(std::chrono::nanoseconds timeout) const {
  if (!unique_writer_->fence_ready(timeout)) return false;
  if (!replicas_ || replicas_->deadline() == CopyDeadline::any_time) return true;
  return replica_writes_started_.settle_for(timeout) &&
         (!replica_writer_ || replica_writer_->fence_ready(timeout));
}

void SaveOperation::fence(std::span<const Stream> streams) {
  unique_writer_->fence(streams);
  if (!replicas_ || replicas_->deadline() == CopyDeadline::any_time) return;
  stall_host(replica_writes_started_, fence_stall);
  if (replica_writer_) replica_writer_->fence(streams);
}

FileRecord SaveOperation::write_attachment(const std::string& name,
                                           const std::string& content) const {
  const timeline::Span span("write attachment", content.size());
  storage_for(folder_).write_file(folder_ / name, content);
  return record_of(name, content, 0,
                   std::min(context_.resources.staging.host_block_bytes(), usual_chunk_bytes));
}

std::vector<FileRecord> SaveOperation::write_attachments() const {
  std::vector<FileRecord> records;
  for (std::size_t i = replicas_ ? replicas_->indices().size() : 0;
       const auto& [name, content] : save_options_.files) {
    if (replicas_ && assignments_[i++].writes == 0) continue;
    try {
      records.push_back(write_attachment(name, content));
    } catch (const Error& error) {
      if (error.system_code() != EEXIST || !replicas_) throw;
      fail(Kind::invalid, "the ranks give different contents for '", name,
           "' in `files`; pass the same contents on every rank, or give each rank's file its own "
           "name");
    }
  }
  return records;
}

Parts SaveOperation::finish_files() {
  replica_writes_started_.wait();
  if (replica_write_failure_) std::rethrow_exception(replica_write_failure_);
  folder_made_.wait();

  WriteResult result;
  for (const auto& [name, value] : save_options_.metrics) result.metrics.push_back({name, value});
  const SavePlan& whole = full_plan_ ? *full_plan_ : unique_writer_->plan();
  std::vector<PiecePlace> places(whole.items().size());
  for (std::size_t i = 0; replicas_ && i < replicas_->indices().size(); ++i) {
    places[replicas_->indices()[i]].value_id = assignments_[i].value_id;
  }
  for (std::optional<StateWriter>* writer : {&unique_writer_, &replica_writer_}) {
    if (!*writer) continue;
    auto [files, written, nan] = (*writer)->finish();
    for (const auto& [index, file, offset] : written) {
      PiecePlace& place = places[index];
      place.file = result.files.size() + file;
      place.offset = offset;
      if (place.value_id >= 0) result.values.push_back(place);
    }
    std::ranges::move(files, std::back_inserter(result.files));
    if (nan && result.nan.empty()) result.nan = whole.path_of(*nan);
  }
  std::ranges::move(write_attachments(), std::back_inserter(result.files));
  return report_of(result, whole, places);
}

void SaveOperation::finish_save() {
  // Nothing may still read the state or write a file after this block, even if the save has failed.
  {
    const timeline::Span span("wait for writes");
    replica_writes_started_.settle();
    unique_writer_->settle();
    if (replica_writer_) replica_writer_->settle();
  }
  if (!replicas_) {
    Manifest manifest = merge(DistinctParts(finish_files()));
    commit_on_rank_zero(std::move(manifest));
    if (context_.tier != nullptr) commit_in_tier();
    return;
  }
  Parts own;
  DistinctParts reports;
  const auto announce = [&] {
    own = finish_files();
    // On a network mount, each machine has to sync the directory entries that it made.
    storage_for(folder_).sync_folder(folder_);
    return digests_of(own);
  };
  const std::string wanted = context_.coordinator.gather_scatter(
      call(), announce, [&](const auto& digests) { return reports.choose(digests); });
  const auto request = [&] { return wanted_parts(own, wanted); };
  const auto decide = [&](std::vector<std::string> requests) {
    reports.receive(std::move(requests));
    commit_on_rank_zero(merge(reports));
    return std::vector(
        static_cast<std::size_t>(reports.ranks()),
        wire::encode(CommitReport{*committed_, stats().bytes, stats().reused_bytes}));
  };
  const auto report =
      wire::decode<CommitReport>(context_.coordinator.gather_scatter(call(), request, decide));
  stats().bytes = report.bytes;
  stats().reused_bytes = report.reused_bytes;
  context_.tier != nullptr ? commit_in_tier() : wait_for_visible_commit(report.sequence);
}

void SaveOperation::commit_in_tier() {
  const auto placed = std::exchange(committed_, std::nullopt);
  retention_failure_ = context_.tier->commit(folder_, context_.coordinator, call());
  committed_ = placed.value_or(0);
}

// A save ends only once every rank can read the step, or one could go on to load an older step.
// The step is committed whatever happens here, and a rank that fails now fails the next call.
void SaveOperation::wait_for_visible_commit(std::int64_t sequence) {
  const auto is_visible = [&] {
    std::int64_t seen = 0;
    std::ignore = attempt([&] { seen = summary_of(context_.repository.path_of(step_)).sequence; });
    return seen == sequence;
  };
  if (context_.coordinator.rank() != 0) {
    await_visible(is_visible, visibility_limit(true, context_.options.timeout));
  }
  std::ignore = attempt([&] { context_.coordinator.check_all(call()); });
}

void SaveOperation::add_late_files(Manifest& manifest) {
  for (const auto& [name, file] : save_options_.commit.late_files->get()) {
    if (name == manifest_name || name == metadata_file_name ||
        std::ranges::count(manifest.files, name, &FileRecord::name) > 0) {
      fail(Kind::invalid, "the trainer wrote '", name, "' for step ", step_,
           ", but the checkpoint itself needs that name; choose another");
    }
    if (file.is_listed && is_plain_file_name(name)) {
      manifest.files.push_back(write_attachment(name, bytes_of(file)));
    } else {
      save_options_.commit.unlisted_files[name] = bytes_of(file);
    }
  }
}

void SaveOperation::commit_on_rank_zero(Manifest manifest) {
  manifest.summary.step = step_;
  if (save_options_.commit.late_files) add_late_files(manifest);
  const bool is_for_hugging_face =
      context_.options.format == DirectoryFormat::hugging_face ||
      std::ranges::count(manifest.files, "config.json", &FileRecord::name) > 0 ||
      // Without the index, a loader that is given a config would not find a model that is in parts.
      std::ranges::any_of(manifest.files, [](const FileRecord& each) {
        return each.name.starts_with("model.part");
      });
  if (const auto index = is_for_hugging_face ? weight_index(manifest) : std::nullopt)
    manifest.files.push_back(write_attachment(weight_index_name, *index));
  for (const FileRecord& file : manifest.files) {
    stats().bytes += file.header_bytes + file.data_bytes;
    if (file.is_reused) stats().reused_bytes += file.header_bytes + file.data_bytes;
  }
  if (context_.tier != nullptr) {
    committed_ = context_.tier->place(std::move(manifest));
    return;
  }
  const StepMetadata head =
      context_.repository.commit(folder_, std::move(manifest), save_options_.commit);
  committed_ = head.sequence;
  retention_failure_ =
      attempt([&] { context_.repository.apply_aliases_and_retention(head, save_options_.commit); });
}

}  // namespace headrace
