#include "storage/object/lease.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <iterator>
#include <sstream>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/process.h"

namespace headrace {
namespace {

constexpr const char* lease_name = ".headrace/lease";
constexpr std::chrono::seconds renewal_interval{10};
constexpr std::chrono::seconds lease_time{30};

// Returns when a process started, or nothing if it has ended or is stopped.
std::string start_of_running(int pid) {
  std::string line;
  std::getline(std::ifstream(text("/proc/", pid, "/stat")), line, '\0');
  std::istringstream after_name(line.substr(line.rfind(')') + 1));
  const std::vector<std::string> fields(std::istream_iterator<std::string>(after_name), {});
  constexpr std::size_t start_time = 19;
  const bool runs = fields.size() > start_time && fields[0].find_first_of("ZXT") != 0;
  return runs ? fields[start_time] : "";
}

Head::Writer this_writer() {
  std::array<char, 256> host{};
  if (gethostname(host.data(), host.size() - 1) != 0) host = {};
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code unknown;
  const Path processes = std::filesystem::read_symlink("/proc/self/ns/pid", unknown);
  return {random_token(), host.data(),
          boot.empty() || unknown ? random_token() : text(boot, " ", processes.native()), getpid(),
          start_of_running(getpid())};
}

// What shows that a writer on another machine lives.
struct Heartbeat {
  Heartbeat(Bucket& bucket, const std::string& run, const Head& head) {
    const auto scope = CachedLookups::from_now();
    const auto lease = bucket.object(join_key(run, lease_name));
    if (lease) etag = lease->info.etag;
    const std::chrono::seconds last(std::max(head.info.modified, lease ? lease->info.modified : 0));
    left = last + lease_time - std::chrono::system_clock::now().time_since_epoch();
  }

  std::string etag;
  std::chrono::nanoseconds left{};  // until the lease ends, if the clocks agree
};

bool may_have_written(const Error& error) {
  return error.system_code() == EEXIST || error.system_code() == EREMOTEIO;
}

}  // namespace

Lease::Lease(Bucket& bucket, std::string run)
    : bucket_(bucket), run_(std::move(run)), self_(this_writer()) {}

std::shared_ptr<const Head> Lease::latest_head() const {
  const auto scope = CachedLookups::of_any_age();
  return bucket_.known_head(run_).value_or(nullptr);
}

std::shared_ptr<const Head> Lease::current_head() const {
  const auto scope = CachedLookups::from_now();
  return bucket_.head(run_);
}

bool Lease::is_named_in(const Head* head) const noexcept {
  return head != nullptr && head->writer && head->writer->id == self_.id;
}

bool Lease::is_held() const { return is_named_in(latest_head().get()); }

void Lease::refuse_overtaken() const {
  const auto head = latest_head();
  if (!head || is_named_in(head.get())) return;
  const std::string who =
      head->writer ? text(" (process ", head->writer->pid, " on ", head->writer->host, ")") : "";
  throw Error(Kind::storage,
              text("another writer", who, " has taken over ", bucket_.url_of(run_),
                   ", so this job can no longer save there; stop one of the two and restore with "
                   "a new checkpointer, or save to another directory"),
              EBUSY);
}

bool Lease::is_held_by_another_process(Bucket& bucket, const std::string& run) {
  const auto head = bucket.head(run);
  if (!head || !head->writer) return false;
  const Head::Writer& writer = *head->writer;
  if (writer.machine != this_writer().machine)
    return Heartbeat(bucket, run, *head).left.count() > 0;
  return writer.pid != getpid() && start_of_running(writer.pid) == writer.started;
}

void Lease::refuse_live_writer(const Head& head) const {
  if (!head.writer || is_named_in(&head)) return;
  const Head::Writer& writer = *head.writer;
  bool is_live = false;
  if (writer.machine == self_.machine) {
    // The caller has seen that no other lease of this process is on the run.
    is_live = writer.pid != self_.pid && start_of_running(writer.pid) == writer.started;
  } else {
    const Heartbeat first(bucket_, run_, head);
    const auto end =
        Bucket::Clock::now() + std::min<std::chrono::nanoseconds>(first.left, lease_time);
    while (!is_live && Bucket::Clock::now() < end) {
      std::this_thread::sleep_for(std::chrono::milliseconds(500));
      const auto now = current_head();
      if (!now || !now->writer) return;
      is_live = now->nonce != head.nonce || Heartbeat(bucket_, run_, head).etag != first.etag;
    }
  }
  if (!is_live) return;
  throw Error(Kind::storage,
              text("another writer holds ", bucket_.url_of(run_), " (process ", writer.pid, " on ",
                   writer.host, "); close or end it, or save to another directory"),
              EBUSY);
}

// Writes the head again under two conditions that do not hold.
void Lease::refuse_lax_server(const Head& head) const {
  const std::string content = head.to_text();
  const std::array<std::string, 2> versions{"", "\"0123456789abcdef0123456789abcdef\"\n1"};
  bucket_.in_parallel(versions.size(), [&](std::size_t i) {
    try {
      bucket_.client().put(join_key(run_, head_name), content, versions.at(i));
    } catch (const Error& error) {
      if (may_have_written(error)) return;
      throw;
    }
    throw Error(Kind::storage,
                text("the server of ", bucket_.url_of(run_),
                     " ignores conditional writes, so two jobs could overwrite each other's "
                     "checkpoints; upgrade it, or save elsewhere"),
                EOPNOTSUPP);
  });
}

void Lease::acquire() {
  std::shared_ptr<const Head> old;
  Head next;
  do {
    old = current_head();
    if (old) refuse_live_writer(*old);
    next = old ? *old : Head();
    next.run = bucket_.url_of(run_);
    next.writer = self_;
  } while (!replace(old, next));
  bucket_.forget(run_);
  if (const auto head = latest_head(); head && is_named_in(head.get())) refuse_lax_server(*head);
  start_thread("store lease", [self = shared_from_this()] {
    self->renew_until_released();
  }).detach();
}

void Lease::renew_until_released() {
  std::unique_lock lock(mutex_);
  while (!released_.wait_for(lock, renewal_interval, [this] { return is_released_; })) {
    lock.unlock();
    bool is_lost = false;
    // A lease that ends during an outage costs nothing, unless another job is waiting for the run.
    std::ignore = attempt([&] {
      is_lost = !is_named_in(current_head().get());
      if (!is_lost) bucket_.client().put(join_key(run_, lease_name), random_token(), std::nullopt);
    });
    if (is_lost) return;
    lock.lock();
  }
}

void Lease::release() noexcept {
  {
    const std::scoped_lock lock(mutex_);
    is_released_ = true;
  }
  released_.notify_all();
  std::ignore = attempt([this] { update([](Head& head) { head.writer.reset(); }); });
}

void Lease::update(const std::function<void(Head&)>& change) {
  bucket_.client().let_others_run([&] {
    const std::scoped_lock lock(update_mutex_);
    for (;;) {
      const auto old = latest_head();
      if (!is_named_in(old.get())) {
        refuse_overtaken();
        fail_on(bucket_.url_of(join_key(run_, head_name)), "find", ENOENT);
      }
      Head next = *old;
      change(next);
      if (replace(old, std::move(next))) return;
    }
  });
}

void Lease::settle() {
  if (is_in_doubt_) update([](Head&) {});
}

// Returns false if another version has taken the place of `old`.
bool Lease::replace(const std::shared_ptr<const Head>& old, Head next) {
  next.nonce = random_token();
  const std::string content = next.to_text();
  is_in_doubt_ = true;
  for (int tries = 3;;) {
    std::this_thread::sleep_until(last_write_ + bucket_.service().between_writes_to_key);
    const auto sent = Bucket::Clock::now();
    try {
      next.info =
          bucket_.client().put(join_key(run_, head_name), content, old ? old->info.version : "");
    } catch (const Error& error) {
      if (!may_have_written(error)) throw;
      // Any failure may be that of a write that succeeded, so the head itself has to tell.
      last_write_ = Bucket::Clock::now();
      const auto found = current_head();
      if ((found ? found->nonce : "") == (old ? old->nonce : "")) {
        if (--tries == 0) throw Error(Kind::storage, error.what(), EREMOTEIO);
        continue;
      }
      if (!found || found->nonce != next.nonce) return false;
      next.info = found->info;
    }
    last_write_ = Bucket::Clock::now();
    bucket_.note_head(run_, std::make_shared<const Head>(std::move(next)), sent);
    is_in_doubt_ = false;
    return true;
  }
}

}  // namespace headrace
