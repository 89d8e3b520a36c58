// Checkpointer's calls that open it, join the ranks, wait and close.

#include <tuple>

#include "base/launcher_env.h"
#include "checkpoint/checkpointer_impl.h"
#include "checkpoint/repository/retention.h"
#include "runtime/unobserved.h"
#include "storage/url.h"

namespace headrace {
namespace {

constexpr std::size_t smallest_budget = 64 << 10;

constexpr const char* all_ranks_advice =
    "; every rank has to make this call, unless the checkpointer is made with distributed=False";

// Without this check, every rank would save as if it were the whole job.
void require_joined_ranks() {
  if (const auto launch = multi_rank_launcher_env()) {
    fail(Kind::invalid, "this job has ", launch->ranks, " ranks (", launch->variable,
         "), and the checkpointer cannot reach the others: initialize torch.distributed first (in "
         "C++, call join), or pass distributed=False to save from this process alone");
  }
}

}  // namespace

std::unique_lock<std::mutex> Checkpointer::Impl::lock_for_collective() {
  if (joined) refuse_forked_child();
  if (!joined && options.distributed != false) require_joined_ranks();
  return joined ? std::unique_lock(collective_mutex) : std::unique_lock<std::mutex>();
}

// No call follows a close, so its error also describes the failures after the first.
void Checkpointer::Impl::report_at_close() {
  const auto first = attempt([this] { report_next(); });
  if (!first) return deliver_warnings();
  std::string others;
  while (const auto next = attempt([this] { report_next(); }))
    others += text("\nAnother failure followed: ", message_of_failure(next));
  if (others.empty()) std::rethrow_exception(first);
  const std::string message = message_of_failure(first) + others;
  try {
    std::rethrow_exception(first);
  } catch (const RankError& error) {
    throw RankError(message, error.ranks());
  } catch (const Error& error) {
    throw Error(error.kind(), message, error.system_code());
  } catch (...) {
    std::throw_with_nested(std::runtime_error(message));
  }
}

void Checkpointer::Impl::release(bool retries_copy) {
  const std::scoped_lock lock(write_mutex);
  closed = true;
  settle();
  if (reuse) reuse->close();
  if (tier) tier->release(retries_copy);
  resources.reset();
  repository.unlock();
  staging.close();
  background = {};
  std::unique_lock state_lock(mutex);
  terminated = terminated || (listener && !joined && listener->received());
  const auto last =
      // The destructor of the listener may wait for saves, so it must not run under `mutex`.
      std::move(listener);
  state_lock.unlock();
  restore_signal_handlers();
}

Checkpointer::Checkpointer(const std::filesystem::path& directory, CheckpointerOptions options) {
  if (directory.empty() || directory.native().find('\0') != std::string::npos) {
    fail(Kind::invalid, "the directory's name is empty, or holds a null character");
  }
  if (options.keep) validate(*options.keep);
  if (options.memory_budget && *options.memory_budget < smallest_budget) {
    fail(Kind::invalid, "the memory budget is in bytes, and must be at least ", smallest_budget,
         ", but it is ", *options.memory_budget);
  }
  if (options.timeout.count() <= 0)
    fail(Kind::invalid, "the timeout must be positive, but it is ",
         std::chrono::duration<double>(options.timeout).count(), " s");
  // The process may change its working directory later.
  const Path root = absolute_location(directory);
  if (!options.local.empty()) options.local = checked_local_folder(root, options);
  impl_ =
      std::make_unique<Impl>(root.has_filename() ? root : root.parent_path(), std::move(options));
}

Checkpointer::~Checkpointer() {
  if (impl_->owner_process.inherited()) {
    // The threads and the lock belong to the parent, so a forked child leaks the object.
    std::ignore = impl_.release();
  } else {
    impl_->release();
    // The caller's warning function may be gone by now.
    impl_->repository.warnings().deliver({});
  }
}

void Checkpointer::join(std::unique_ptr<Peers> peers) {
  Impl& self = *impl_;
  const std::scoped_lock lock(self.write_mutex, self.collective_mutex);
  if (self.joined || self.resources) {
    fail(Kind::invalid, "the checkpointer of ", self.root.native(),
         " has already joined ranks, or has saved without them; call join once, before the first "
         "save");
  }
  if (peers->size() == 1) return;
  if (!self.closed) self.background = {peers->another(), self.options.timeout};
  self.foreground = {std::move(peers), self.options.timeout, all_ranks_advice};
  self.joined = true;
}

bool Checkpointer::stopping() {
  Impl& self = *impl_;
  if (self.owner_process.inherited()) return false;
  std::unique_lock lock(self.mutex);
  if (self.closed && !self.listener) return self.terminated;
  if (!self.listener) self.listener = std::make_unique<SignalListener>(std::vector{SIGTERM});
  reinstall_signal_handlers();
  const bool received = self.listener->received();
  lock.unlock();
  const bool terminated = self.any_rank("stopping", received);
  lock.lock();
  if (terminated && self.listener) self.listener->mark_reported();
  return self.terminated = terminated;
}

void Checkpointer::wait() {
  impl_->settle();
  while (impl_->own_tier() != nullptr && !impl_->tier->finish_copy(std::chrono::hours(1))) {
  }
  impl_->report_all();
}

bool Checkpointer::wait_for(std::chrono::nanoseconds timeout) {
  const std::vector<Task> tasks = impl_->in_flight().unreported;
  // The tasks end in order.
  if (!tasks.empty() && !tasks.back().settle_for(timeout)) return false;
  if (impl_->own_tier() != nullptr && !impl_->tier->finish_copy(timeout)) return false;
  impl_->report_all();
  return true;
}

void Checkpointer::close() {
  if (impl_->owner_process.inherited()) return;
  impl_->release(true);
  impl_->report_at_close();
}

}  // namespace headrace
