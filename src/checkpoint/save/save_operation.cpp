#include "checkpoint/save/save_operation.h"

#include <algorithm>
#include <cerrno>
#include <iterator>
#include <tuple>
#include <utility>

#include "base/errors.h"
#include "checkpoint/coordinator/serialization.h"
#include "checkpoint/save/stall.h"
#include "simd/kernels.h"
#include "storage/mount.h"
#include "trace/timeline.h"

namespace headrace {
namespace {

struct Whereabouts {
  std::string root;
  std::string folder;  // within it

  static auto fields(auto& self) { return std::tie(self.root, self.folder); }
};

void await_sight(const Path& root, const Whereabouts& made, std::chrono::nanoseconds timeout) {
  const auto is_visible = [&] {
    return storage_for(root).type(root / made.folder) == FileType::directory;
  };
  if (await_visible(is_visible, visibility_limit(root == made.root, timeout))) return;
  throw Error(Kind::storage,
              text("the ranks cannot see the same directory: what rank 0 made in ", made.root,
                   " is not in ", root.native()),
              ENOENT);
}

}  // namespace

void validate_attachments(const std::map<std::string, std::string>& files, const Layout& layout) {
  for (const auto& [name, content] : files) {
    if (!is_plain_file_name(name)) {
      fail(Kind::invalid, "'", name, "' in `files` is not a plain file name");
    }
    if (name == manifest_name || layout.may_name_a_file(name)) {
      fail(Kind::invalid, "'", name, "' in `files` is a name that the checkpoint itself needs");
    }
  }
}

Save::Save(std::int64_t step, Layout layout, SaveOptions given, const Site& site)
    : step_(step), site_(site), given_(std::move(given)) {
  prepare_to_read(layout, given_.devices);
  if (site.coordinator.size() == 1) {
    own_.emplace(std::move(layout), given_.devices, site.options, site.resources);
    return;
  }
  replicas_.emplace(whole_.emplace(std::move(layout)), given_.devices, site.options.memory_budget);
  std::vector<std::size_t> sole;
  for (const Stored& stored : whole_->stored()) {
    if (stored.sole && stored.tensor.bytes() > 0) sole.push_back(stored.index);
  }
  own_.emplace(whole_->part(sole, site.coordinator.rank(), "", whole_->owners()), given_.devices,
               site.options, site.resources, 0);
  // A guard has to be gone by the fence, which does not wait for copies.
  if (replicas_->timing() == Timing::any_time) whole_->take_owners();
}

std::string Save::call() const { return text("the save of step ", step_); }

Save::Tasks Save::start() {
  termination_delay_.emplace();
  const auto self = shared_from_this();
  SaveResources& resources = site_.resources;
  const bool caller_waits = replicas_ && replicas_->timing() == Timing::at_call;
  // Not behind the deletion of old checkpoints, since the caller may be waiting for it.
  if (replicas_)
    divided_ = submit(resources.envoy(),
                      {.run = [self] { self->divide_replicas(); }, .name = "compare replicas"});
  folder_made_ =
      submit(resources.committer, {.run = [self] { self->make_folder(); }, .name = "make folder"});
  own_->start(folder_, folder_made_, self);

  if (caller_waits) {
    share_failure_ = attempt([this] { start_share(); });
  } else if (replicas_) {
    share_started_ =
        submit(resources.envoy(), {.run = [self] { self->start_share(); }, .name = "start share"});
  }

  const auto tidy = [self] {
    self->own_->close_files();
    if (self->share_) self->share_->close_files();
    if (self->site_.coordinator.rank() != 0) return;
    const auto failure = attempt([&] { self->site_.repository.collect_garbage(); });
    // A failed save has its error, and a second would fail the process after that one was handled.
    if (failure && self->committed_) std::rethrow_exception(failure);
    if (self->retention_failure_) std::rethrow_exception(self->retention_failure_);
  };
  const Task committed =
      submit(resources.committer, {.run = [self] { self->commit(); }, .name = "finish save"});
  termination_delay_->report_failure_of(committed);
  return {committed, submit(resources.committer, {.run = tidy, .name = "delete old files"})};
}

void Save::divide_replicas() {
  const auto say = [this] { return wire::encode(replicas_->holdings(*whole_, given_.files)); };
  const auto decide = [](const std::vector<std::string>& said) {
    std::vector<Holdings> holdings(said.size());
    std::ranges::transform(said, holdings.begin(), wire::decode<Holdings>);
    std::vector<std::string> answers(said.size());
    std::ranges::transform(allot(holdings), answers.begin(), wire::encode<std::vector<Allotment>>);
    return answers;
  };
  allotments_ =
      wire::decode<std::vector<Allotment>>(site_.coordinator.consult(call(), say, decide));
}

void Save::start_share() {
  divided_.settle();
  Owners owners = whole_->take_owners();
  divided_.wait();
  std::vector<std::size_t> share;
  bool only_copies = true;
  for (std::size_t i = 0; const std::size_t index : replicas_->indices()) {
    if (!allotments_[i++].writes) continue;
    share.push_back(index);
    only_copies = only_copies && whole_->stored()[index].timing == Timing::any_time;
  }
  if (only_copies) owners.clear();
  owners.push_back(replicas_->copies());

  for (DeviceUse& use : given_.devices) {
    for (const Stored& stored : whole_->stored()) {
      if (stored.sole && stored.tensor.device == use.stream.device()) deduct(stored.tensor, use);
    }
  }
  share_.emplace(whole_->part(share, site_.coordinator.rank(), "-shared", std::move(owners)),
                 given_.devices, site_.options, site_.resources, own_->snapshot.staging_bytes());
  share_->start(folder_, folder_made_, shared_from_this());
}

void Save::make_folder() {
  divided_.settle();
  const auto decide = [this](const std::vector<std::string>& said) {
    const Path folder = site_.repository.begin(step_);
    return std::vector(
        said.size(), wire::encode(Whereabouts{site_.repository.root(),
                                              folder.lexically_relative(site_.repository.root())}));
  };
  const auto say = [this] {
    divided_.wait();
    return std::string();
  };
  const auto made = wire::decode<Whereabouts>(site_.coordinator.consult(call(), say, decide));
  if (site_.coordinator.rank() != 0)
    await_sight(site_.repository.root(), made, site_.options.timeout);
  folder_ = site_.repository.root() / made.folder;
}

bool Save::fence_ready(std::chrono::nanoseconds timeout) const {
  if (!own_->snapshot.fence_ready(timeout)) return false;
  if (!replicas_ || replicas_->timing() == Timing::any_time) return true;
  return share_started_.settle_for(timeout) && (!share_ || share_->snapshot.fence_ready(timeout));
}

void Save::fence(std::span<const Stream> streams) {
  own_->snapshot.fence(streams);
  if (!replicas_ || replicas_->timing() == Timing::any_time) return;
  stall_host(share_started_, fence_stall);
  if (share_) share_->snapshot.fence(streams);
}

std::vector<FileRecord> Save::write_attachments() const {
  const std::size_t chunk_bytes = own_->snapshot.chunk_bytes();
  std::vector<FileRecord> records;
  for (std::size_t i = replicas_ ? replicas_->indices().size() : 0;
       const auto& [name, content] : given_.files) {
    if (replicas_ && !allotments_[i++].writes) continue;
    FileRecord& record = records.emplace_back(
        FileRecord{.name = name, .data_bytes = content.size(), .chunk_bytes = chunk_bytes});
    for (std::size_t at = 0; at < content.size(); at += chunk_bytes) {
      record.checksums.push_back(simd::kernels().checksum(
          content.data() + at, std::min(chunk_bytes, content.size() - at)));
    }
    const timeline::Span span("write attachment", content.size());
    try {
      storage_for(folder_).write_file(folder_ / name, content);
    } catch (const Error& error) {
      if (error.system_code() != EEXIST || !replicas_) throw;
      fail(Kind::invalid, "the ranks give different contents for '", name, "' in `files`");
    }
  }
  return records;
}

Report Save::finish_files() {
  share_started_.wait();
  if (share_failure_) std::rethrow_exception(share_failure_);
  folder_made_.wait();

  Report report;
  for (const auto& [name, value] : given_.metrics) report.metrics.push_back({name, value});
  const Layout& whole = whole_ ? *whole_ : own_->snapshot.layout();
  std::vector<Report::Part> places(whole.stored().size());
  for (std::size_t i = 0; replicas_ && i < replicas_->indices().size(); ++i) {
    places[replicas_->indices()[i]].thing = allotments_[i].thing;
  }
  for (std::optional<Batch>* batch : {&own_, &share_}) {
    if (!*batch) continue;
    for (const Stored& stored : (*batch)->snapshot.layout().stored()) {
      places[stored.index].file = static_cast<std::int64_t>(report.files.size() + stored.file);
      places[stored.index].offset = stored.begin;
    }
    std::ranges::move((*batch)->finish(), std::back_inserter(report.files));
    const auto nan = (*batch)->snapshot.first_with_nan();
    if (nan && report.nan.empty()) report.nan = whole.path_of(*nan);
  }
  std::ranges::move(write_attachments(), std::back_inserter(report.files));
  report.entries = describe_entries(whole, places);
  return report;
}

void Save::commit() {
  // Whatever has failed, nothing may still be reading the state or writing a file afterwards.
  {
    const timeline::Span span("wait for writes");
    share_started_.settle();
    own_->settle();
    if (share_) share_->settle();
  }
  if (!replicas_) return publish(merge(1, [this](int) { return finish_files(); }));
  const auto say = [this] {
    const Report report = finish_files();
    // On a network mount, each machine answers for the names that it made.
    storage_for(folder_).sync_folder(folder_);
    return wire::encode(report);
  };
  const auto decide = [this](std::vector<std::string> said) {
    publish(merge(site_.coordinator.size(), [&](int rank) {
      return wire::decode<Report>(std::exchange(said[static_cast<std::size_t>(rank)], {}));
    }));
    said.assign(said.size(), wire::encode(*committed_));
    return said;
  };
  await_commit_in_view(wire::decode<std::int64_t>(site_.coordinator.consult(call(), say, decide)));
}

// A save ends only once every rank can read the step, or one could go on to load an older step.
// The step is committed whatever happens here, and a rank that fails now fails the next call.
void Save::await_commit_in_view(std::int64_t sequence) {
  const auto is_visible = [&] {
    std::int64_t seen = 0;
    std::ignore = attempt([&] { seen = summary_of(site_.repository.path_of(step_)).sequence; });
    return seen == sequence;
  };
  if (site_.coordinator.rank() != 0) {
    await_visible(is_visible, visibility_limit(true, site_.options.timeout));
  }
  std::ignore = attempt([&] { site_.coordinator.agree(call()); });
}

void Save::publish(Manifest manifest) {
  manifest.summary.step = step_;
  const StepMetadata head = site_.repository.commit(folder_, std::move(manifest), given_.commit);
  committed_ = head.sequence;
  retention_failure_ = attempt([&] { site_.repository.tidy(head, given_.commit); });
}

}  // namespace headrace
