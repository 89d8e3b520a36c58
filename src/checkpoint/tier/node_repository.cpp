#include "checkpoint/tier/node_repository.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/errors.h"
#include "checkpoint/format/metadata_file.h"
#include "checkpoint/repository/pins.h"

namespace headrace {

void NodeRepository::open(const Path& root, bool leads) {
  std::unique_ptr<Repository> repository;
  if (leads) {
    repository = std::make_unique<Repository>(root, NameFormat(), RetentionPolicy());
    repository->lock();
  }
  const std::scoped_lock lock(mutex_, root_mutex_);
  root_ = root;
  repository_ = std::move(repository);
}

void NodeRepository::close() noexcept {
  const std::scoped_lock lock(mutex_, root_mutex_);
  repository_.reset();
}

Path NodeRepository::root() const {
  const std::scoped_lock lock(root_mutex_);
  return root_;
}

Path NodeRepository::path_of(std::int64_t step) const {
  return root() / NameFormat().folder_name(step);
}

bool NodeRepository::leads() const {
  const std::scoped_lock lock(root_mutex_);
  return repository_ != nullptr;
}

Path NodeRepository::begin(std::int64_t step) {
  const std::scoped_lock lock(mutex_);
  if (!repository_) return {};
  repository_->lock();  // A cleaner may have deleted the folder.
  is_saving_ = true;
  return repository_->begin(step).lexically_relative(root_);
}

void NodeRepository::commit(const Path& temporary, std::int64_t step, std::string_view manifest,
                            std::string_view metadata) {
  const std::scoped_lock lock(mutex_);
  if (!repository_) return;
  if (!metadata.empty()) storage_for(root_).write_file(temporary / metadata_file_name, metadata);
  repository_->publish(temporary, step, manifest);
}

void NodeRepository::end_save() {
  const std::scoped_lock lock(mutex_);
  is_saving_ = false;
  if (repository_) repository_->collect_garbage();
}

void NodeRepository::collect_garbage() {
  const std::scoped_lock lock(mutex_);
  if (repository_ && !is_saving_) repository_->collect_garbage();
}

void NodeRepository::mark(StepMark mark, std::int64_t sequence) {
  const std::scoped_lock lock(mutex_);
  if (repository_) add_mark(mark, sequence);
}

void NodeRepository::add_mark(StepMark mark, std::int64_t sequence) const {
  const Storage& storage = storage_for(root_);
  const Path path = mark_path(root_, mark, sequence);
  if (storage.exists(path.parent_path()) && !storage.exists(path)) storage.make_folder(path);
}

std::vector<std::int64_t> NodeRepository::step_numbers() const {
  std::vector<std::int64_t> steps;
  for (const std::string& name : storage_for(root_).list(root_)) {
    if (const auto step = NameFormat().step_named(name)) steps.push_back(*step);
  }
  return steps;
}

std::vector<std::int64_t> NodeRepository::pinned_steps() const {
  const std::scoped_lock lock(mutex_);
  if (!repository_) return {};
  std::vector<std::int64_t> steps = step_numbers();
  std::erase_if(steps, [&](std::int64_t step) { return !has_pin(repository_->path_of(step)); });
  return steps;
}

void NodeRepository::apply(const NodeUpdate& update) {
  const std::scoped_lock lock(mutex_);
  if (!repository_) return;
  for (const std::int64_t sequence : update.copied) add_mark(StepMark::copied, sequence);
  for (const std::int64_t step : update.unpinned) remove_pin(repository_->path_of(step));
  for (const CheckpointId& id : update.removed) {
    // A save may have replaced the step since rank 0 chose it.
    bool is_same = false;
    std::ignore = attempt([&] { is_same = summary_of(repository_->path_of(id.step)).id() == id; });
    if (is_same) repository_->expire(id.step);
  }
  if (!update.kept.empty()) keep_only(update.kept);
}

void NodeRepository::keep_only(const std::vector<CheckpointId>& kept) {
  for (const std::int64_t step : step_numbers()) {
    if (std::ranges::count(kept, step, &CheckpointId::step) == 0) repository_->expire(step);
  }
  const Storage& storage = storage_for(root_);
  const Path marks = root_ / NameFormat().private_folder();
  for (const std::string& name : storage.list(marks)) {
    const std::int64_t sequence = marked_sequence(name);
    if (sequence != 0 && std::ranges::count(kept, sequence, &CheckpointId::sequence) == 0)
      storage.remove(marks / name);
  }
}

bool NodeRepository::remove(std::int64_t step) {
  const std::scoped_lock lock(mutex_);
  if (!repository_ || std::ranges::count(step_numbers(), step) == 0) return false;
  repository_->remove(step);
  return true;
}

}  // namespace headrace
