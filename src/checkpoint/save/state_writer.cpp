#include "checkpoint/save/state_writer.h"

#include <algorithm>
#include <cerrno>
#include <ranges>
#include <tuple>
#include <utility>

#include "base/errors.h"
#include "base/parallel.h"
#include "checkpoint/save/stall.h"

namespace headrace {
namespace {

// A smaller file is written too soon to be worth one more to create and to sync.
constexpr std::size_t smallest_split_bytes = 256 << 20;

std::size_t snapshot_bytes(const SavePlan& plan, Device device) {
  std::size_t bytes = 0;
  for (const WriteItem& item : plan.items()) {
    if (item.tensor.device == device) bytes += round_up(item.tensor.bytes(), tensor_alignment);
  }
  return bytes;
}

}  // namespace

StateWriter::StateWriter(SavePlan plan, FileSet set, const Context& context,
                         std::optional<std::size_t> other_stager_bytes)
    : context_(context),
      set_(set),
      uses_(context.save.devices),
      other_stager_bytes_(other_stager_bytes) {
  if (context.history == nullptr) {
    add_writer(without_parts, std::move(plan));
    return;
  }
  owners_ = whole_.emplace(std::move(plan)).take_owners();
  // The size of the pinned blocks should suit the whole state, whichever writer comes first.
  for (const DeviceUse& use : uses_) {
    const std::size_t bytes = snapshot_bytes(*whole_, use.stream.device());
    if (bytes > 0 && !use.stream.device().is_host())
      context.resources.staging.pinned_block_bytes(bytes);
  }
  reuse_.emplace(*whole_, uses_, *context.history, set, context.ranks);
}

const SavePlan& StateWriter::plan() const {
  return whole_ ? *whole_ : writers_[without_parts].value().stager.plan();
}

FileSetWriter& StateWriter::add_writer(Writer which, SavePlan plan) {
  const auto& parallelism = context_.resources.parallelism;
  // Under a budget, the pool has room for only one unfinished upload of each set of files.
  const bool uploads_in_turn = parallelism.needs_order && context_.options.memory_budget;
  for (const auto& earlier : writers_) {
    if (earlier && uploads_in_turn) earlier->stager.await_staged();
  }
  if (parallelism.needs_several_files && which != without_parts) {
    if (!uploads_in_turn) plan.alternate_between_files();
  } else if (parallelism.needs_several_files && context_.ranks == 1) {
    plan.spread_over(parallelism.writers, smallest_split_bytes, context_.save.files);
  }
  std::vector<DeviceUse> uses;
  for (DeviceUse& use : uses_) {
    const Device device = use.stream.device();
    const std::size_t bytes = device.is_host() ? 0 : snapshot_bytes(plan, device);
    uses.push_back(bytes > 0 && use.with_buffer ? use.with_buffer(bytes) : use);
    for (const WriteItem& item : plan.items()) {
      if (item.tensor.device == device) deduct(item.tensor, use);
    }
  }
  std::optional<std::size_t> others = other_stager_bytes_;
  if (reuse_ && (which != without_parts || reuse_->has_parts(HashTime::at_call) ||
                 reuse_->has_parts(HashTime::after_call))) {
    others = others.value_or(0) + staging_bytes_;
  }
  FileSetWriter& writer =
      writers_[which].emplace(std::move(plan), uses, context_.options, context_.resources, others);
  staging_bytes_ += writer.stager.staging_bytes();
  return writer;
}

void StateWriter::start(const Path& folder, const Task& made,
                        const std::shared_ptr<const void>& holds) {
  if (!reuse_) return writers_[without_parts].value().start(folder, made, holds);

  const bool continues = reuse_->has_parts(HashTime::after_call);
  failure_ = attempt([&] {
    // The device hashes while the host queues the other tensors' copies.
    reuse_->hash_on_devices(uses_, owners_);
    auto files = reuse_->other_files();
    if (whole_->items().empty() && !whole_->files().empty())
      files.push_back({whole_->files().front().name});
    if (!files.empty())
      add_writer(without_parts, whole_->select(files, owners_)).start(folder, made, holds);
    if (reuse_->has_parts(HashTime::at_call)) start_parts(HashTime::at_call, folder, made, holds);
  });
  if (failure_ || !continues) return owners_.clear();
  const auto go_on = [this, &folder, made, holds] {
    failure_ = attempt([&] { start_parts(HashTime::after_call, folder, made, holds); });
    owners_.clear();
  };
  decided_ = submit(context_.history->hasher(), {.run = go_on, .holds = holds});
}

void StateWriter::start_parts(HashTime time, const Path& folder, const Task& made,
                              const std::shared_ptr<const void>& holds) {
  const Writer which = time == HashTime::at_call ? parts_at_call : parts_after_call;
  const std::vector<Stream>& streams = context_.resources.writers;
  std::vector<StoredPart*> changed;
  std::vector<SavePlan::Selection> files;
  for (PlannedPart& planned : reuse_->decide(time, static_cast<unsigned>(streams.size()))) {
    StoredPart& stored = parts_.emplace_back(std::move(planned), which);
    if (stored.planned.source) {
      stored.duplicated = submit(streams[parts_.size() % streams.size()],
                                 {.after = {made},
                                  .run = [this, &stored, &folder] { duplicate(stored, folder); },
                                  .holds = holds,
                                  .name = "reuse file"});
      continue;
    }
    changed.push_back(&stored);
    files.push_back({stored.planned.part.name.file(), stored.planned.positions});
    std::ranges::sort(files.back().positions);
  }
  if (files.empty()) return;
  FileSetWriter& writer = add_writer(which, whole_->select(files, owners_));
  for (std::size_t i = 0; const FileLayout& file : writer.stager.plan().files())
    writer.header_metadata.push_back(part_metadata(members_in(*changed[i++], file)));
  writer.start(folder, made, holds);
}

std::vector<PartMember> StateWriter::members_in(const StoredPart& stored,
                                                const FileLayout& file) const {
  std::vector<const WriteItem*> items = file.tensors;
  std::ranges::sort(items, {}, &WriteItem::index);
  std::vector<PartMember> members = stored.planned.part.members;
  for (std::size_t i = 0; const std::size_t position : stored.planned.positions) {
    const std::size_t index = plan().items()[position].index;
    members[i++].offset = (*std::ranges::lower_bound(items, index, {}, &WriteItem::index))->begin;
  }
  return members;
}

// The tensors may have changed by now. So if the source cannot be duplicated, the bytes come from
// any copy that can still be read.
void StateWriter::duplicate(StoredPart& stored, const Path& folder) {
  const Part& part = stored.planned.part;
  const std::shared_ptr<PartCopy>& source = stored.planned.source;
  const Storage& storage = storage_for(folder);
  const Path target = folder / part.name.file();
  bool is_refused = false;
  std::exception_ptr failure =
      attempt([&] { is_refused = !storage.duplicate(source->holders.back().path, target); });
  if (!failure && !is_refused) {
    source->has_been_duplicated = true;
    stored.copy = source;
    return;
  }
  // A file with too many links, or with another owner, is refused only until it is written anew.
  if (is_refused && !source->has_been_duplicated) {
    for (const std::size_t position : stored.planned.positions)
      reuse_->history(position)->cannot_be_reused = true;
    context_.history->warnings().add_once(
        "duplicate",
        text(source->holders.back().path.native(), " can be neither linked nor copied ",
             "by its store, so incremental saves write its tensors every time"));
  }
  source->is_unusable = true;  // No later save tries it again.
  for (const auto& copy : part.copies) {
    for (const PartCopy::Holder& holder : copy->holders | std::views::reverse) {
      const auto again = attempt([&] {
        storage.remove(target);
        stored.copy = copy->rewrite(holder.path, target);
      });
      if (!again) return;
      if (!failure) failure = again;
    }
  }
  std::rethrow_exception(failure);
}

bool StateWriter::fence_ready(std::chrono::nanoseconds timeout) const {
  return decided_.settle_for(timeout) && std::ranges::all_of(writers_, [&](const auto& each) {
           return !each || each->stager.fence_ready(timeout);
         });
}

void StateWriter::fence(std::span<const Stream> streams) {
  stall_host(decided_, fence_stall);
  for (auto& writer : writers_) {
    if (writer) writer->stager.fence(streams);
  }
}

void StateWriter::finish_writer(Writer which) {
  FileSetWriter& writer = writers_[which].value();
  const SavePlan& its_plan = writer.stager.plan();
  std::vector<FileRecord> records = writer.finish();
  const auto nan = writer.stager.first_with_nan();
  if (nan) written_.first_with_nan = std::min(*nan, written_.first_with_nan.value_or(*nan));
  if (which == without_parts) {
    for (const WriteItem& item : its_plan.items())
      written_.places.push_back({item.index, item.file, item.begin});
    written_.files = std::move(records);
    return;
  }
  for (std::size_t i = 0; StoredPart& stored : parts_) {
    if (stored.writer != which || stored.planned.source) continue;
    stored.copy =
        std::make_shared<PartCopy>(std::move(records[i]), members_in(stored, its_plan.files()[i]));
    ++i;
    if (!nan) continue;
    // Any of this writer's files may have NaN, and a step that reused it would not know.
    stored.copy->is_unusable = true;
    for (const std::size_t position : stored.planned.positions) {
      if (plan().items()[position].index == *nan) reuse_->history(position)->has_nan = true;
    }
  }
}

void StateWriter::settle() {
  // These files are synced while the parts are hashed.
  std::exception_ptr failure;
  if (writers_[without_parts]) {
    writers_[without_parts]->settle();
    failure = attempt([this] { finish_writer(without_parts); });
  }
  decided_.settle();
  if (!failure_) failure_ = failure;
  if (reuse_) reuse_->settle();
  for (const Writer which : {parts_at_call, parts_after_call}) {
    if (writers_[which]) writers_[which]->settle();
  }
  for (const StoredPart& stored : parts_) stored.duplicated.settle();
}

StateWriter::Written StateWriter::finish() {
  if (failure_) std::rethrow_exception(failure_);
  if (reuse_) reuse_->take_device_hashes();
  for (const Writer which : {parts_at_call, parts_after_call}) {
    if (writers_[which]) finish_writer(which);
  }
  for (const StoredPart& stored : parts_) {
    stored.duplicated.wait();
    const PlannedPart& planned = stored.planned;
    for (std::size_t i = 0; const std::size_t position : planned.positions) {
      written_.places.push_back({plan().items()[position].index, written_.files.size(),
                                 stored.copy->members()[i++].offset});
    }
    FileRecord& record = written_.files.emplace_back(stored.copy->record());
    record.name = planned.part.name.file();
    record.is_reused = stored.copy == planned.source;
  }
  return std::move(written_);
}

void StateWriter::close_files() {
  for (auto& writer : writers_) {
    if (writer) writer->close_files();
  }
}

void StateWriter::record(bool is_committed) {
  if (!reuse_) return;
  ReuseHistory& history = *context_.history;
  if (!is_committed) {
    for (const StoredPart& stored : parts_) {
      if (stored.copy) history.add_unconfirmed(stored.planned.part, *stored.copy);
    }
    return;
  }
  std::vector<Part> parts(parts_.size());
  run_in_parallel(parts.size(), context_.resources.parallelism.writers, [&](std::size_t i) {
    // A part that cannot be recorded is written anew.
    std::ignore = attempt([&] {
      history.add_holder(parts_[i].planned.part, parts_[i].copy);
      parts[i] = std::move(parts_[i].planned.part);
    });
  });
  std::erase_if(parts, [](const Part& each) { return each.members.empty(); });
  history.of(set_).parts = std::move(parts);
}

}  // namespace headrace
