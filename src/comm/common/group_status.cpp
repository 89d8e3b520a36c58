#include "comm/common/group_status.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/process.h"
#include "comm/common/prefix_store.h"

namespace headrace {
namespace {

std::atomic<bool> a_group_has_failed = false;

}  // namespace

bool any_group_has_failed() noexcept { return a_group_has_failed; }

void note_group_failure() noexcept { a_group_has_failed = true; }

void GroupStatus::fail(const std::exception_ptr& cause) noexcept {
  std::vector<std::weak_ptr<Engine>> engines;
  {
    const std::scoped_lock lock(mutex_);
    if (failed_) return;
    note_group_failure();
    unobserved->set_fatal(cause);
    cause_ = cause;
    failed_ = true;
    engines = std::move(engines_);
  }
  for (const auto& each : engines) {
    if (const auto engine = each.lock()) engine->abort(cause);
  }
}

std::exception_ptr GroupStatus::fail_this_rank(const std::string& what) {
  auto cause = std::make_exception_ptr(members.rank_error({&members.rank, 1}, what));
  fail(cause);
  return cause;
}

void GroupStatus::mark_closed() {
  const std::scoped_lock lock(mutex_);
  if (failed_) return;
  cause_ = std::make_exception_ptr(Error(Kind::invalid, "this group is closed; make a new one"));
  failed_ = true;
}

void GroupStatus::abort_on_failure(const std::shared_ptr<Engine>& engine) {
  std::unique_lock lock(mutex_);
  if (!failed_) return engines_.push_back(engine);
  lock.unlock();
  engine->abort(cause_);
}

std::vector<int> GroupStatus::awaited() const {
  const std::scoped_lock lock(mutex_);
  return awaited_;
}

void GroupStatus::set_awaited(std::vector<int> job_ranks) {
  const std::scoped_lock lock(mutex_);
  awaited_ = std::move(job_ranks);
}

void GroupStatus::settle(const Task& task) const {
  while (!task.settle_for(std::chrono::milliseconds(50))) allow_interrupt();
}

void GroupStatus::allow_interrupt() const {
  if (options.interrupt && !is_our_thread()) options.interrupt();
}

HostWait::~HostWait() {
  if (has_waited_) status_.set_awaited({});
}

std::chrono::nanoseconds HostWait::timeout() const {
  return std::min(timeout_, status_.wait_limit());
}

void HostWait::keep_waiting(std::chrono::nanoseconds waited, std::span<const int> absent) {
  check(waited, absent);
  notify(waited, absent);
}

void HostWait::notify(std::chrono::nanoseconds waited, std::span<const int> absent,
                      std::string_view explanation) {
  if (notice_.is_due(waited)) {
    notice_.print(status_.members, absent, describe(), timeout(), explanation);
  }
}

void HostWait::check(std::chrono::nanoseconds waited, std::span<const int> absent) {
  const Members& members = status_.members;
  if (waited >= timeout()) {
    throw CollectiveTimeout(members.rank_error(
        absent,
        text("did not come to ", describe(), " before the timeout of ", in_seconds(timeout()))));
  }
  status_.check();
  if (!absent.empty()) {
    has_waited_ = true;
    status_.set_awaited(members.in_job(absent));
  }
  try {
    status_.allow_interrupt();
  } catch (...) {
    // The program's exception ends only this call. Later calls and other ranks get a RankError.
    status_.fail_this_rank("was interrupted in " + describe());
    throw;
  }
}

}  // namespace headrace
