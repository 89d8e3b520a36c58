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

void Health::fail(const std::exception_ptr& cause) noexcept {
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

std::exception_ptr Health::give_up(const std::string& charge) {
  auto cause = std::make_exception_ptr(members.blame({&members.rank, 1}, charge));
  fail(cause);
  return cause;
}

void Health::retire() {
  const std::scoped_lock lock(mutex_);
  if (failed_) return;
  cause_ = std::make_exception_ptr(Error(Kind::invalid, "this group is closed"));
  failed_ = true;
}

void Health::watch(const std::shared_ptr<Engine>& engine) {
  std::unique_lock lock(mutex_);
  if (!failed_) return engines_.push_back(engine);
  lock.unlock();
  engine->abort(cause_);
}

std::vector<int> Health::awaited() const {
  const std::scoped_lock lock(mutex_);
  return awaited_;
}

void Health::set_awaited(std::vector<int> job_ranks) {
  const std::scoped_lock lock(mutex_);
  awaited_ = std::move(job_ranks);
}

void Health::settle(const Task& task) const {
  while (!task.settle_for(std::chrono::milliseconds(50))) {
    if (options.interrupt && !is_our_thread()) options.interrupt();
  }
}

Patience::~Patience() {
  if (has_waited_) health_.set_awaited({});
}

std::chrono::nanoseconds Patience::timeout() const {
  return std::min(timeout_, health_.wait_limit());
}

void Patience::keep_waiting(std::chrono::nanoseconds waited, std::span<const int> absent) {
  check(waited, absent);
  notify(waited, absent);
}

void Patience::notify(std::chrono::nanoseconds waited, std::span<const int> absent,
                      std::string_view explanation) {
  if (notice_.is_due(waited)) {
    notice_.print(health_.members, absent, describe(), timeout(), explanation);
  }
}

void Patience::check(std::chrono::nanoseconds waited, std::span<const int> absent) {
  const Members& members = health_.members;
  if (waited >= timeout()) {
    throw Overdue(members.blame(absent, text("did not come to ", describe(),
                                             " before the timeout of ", in_seconds(timeout()))));
  }
  health_.check();
  if (!absent.empty()) {
    has_waited_ = true;
    health_.set_awaited(members.in_job(absent));
  }
  if (!health_.options.interrupt || is_our_thread()) return;
  try {
    health_.options.interrupt();
  } catch (...) {
    // What the program threw is for this call alone.
    health_.give_up("was interrupted in " + describe());
    throw;
  }
}

}  // namespace headrace
