// The lock of a run in a bucket, which is a Lease that the whole process knows of.
#pragma once

#include <cerrno>
#include <map>
#include <mutex>
#include <utility>

#include "base/errors.h"
#include "storage/object/lease.h"

namespace headrace {

// The runs of one bucket that this process holds.
class HeldRuns {
 public:
  // A held run, and a path within it.
  struct Name {
    std::shared_ptr<Lease> lease;
    std::string run;
    std::string name;
  };

  bool add(const std::string& run, std::shared_ptr<Lease> lease) {
    const std::scoped_lock lock(mutex_);
    return leases_.emplace(run, std::move(lease)).second;
  }

  void remove(const std::string& run) {
    const std::scoped_lock lock(mutex_);
    leases_.erase(run);
  }

  std::map<std::string, std::shared_ptr<Lease>> all() {
    const std::scoped_lock lock(mutex_);
    return leases_;
  }

  std::optional<Name> above(const std::string& path) {
    const std::scoped_lock lock(mutex_);
    for (std::string run = path; !run.empty();) {
      run = parent_and_name(run).first;
      if (const auto found = leases_.find(run); found != leases_.end())
        return Name{found->second, run, path.substr(run.empty() ? 0 : run.size() + 1)};
    }
    return std::nullopt;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Lease>> leases_;
};

class ObjectLock final : public DirectoryLock {
 public:
  ObjectLock(Bucket& bucket, HeldRuns& held, std::string run)
      : held_(held), run_(std::move(run)), lease_(std::make_shared<Lease>(bucket, run_)) {
    if (!held_.add(run_, lease_)) {
      throw Error(Kind::storage,
                  text("another writer holds ", bucket.url_of(run_),
                       ", in this process; close it, or save to another directory"),
                  EBUSY);
    }
    if (const auto failure = attempt([this] { lease_->acquire(); })) {
      release();
      std::rethrow_exception(failure);
    }
  }
  ObjectLock(const ObjectLock&) = delete;
  ObjectLock& operator=(const ObjectLock&) = delete;
  ~ObjectLock() override { release(); }

  void refuse_replaced() const override { lease_->refuse_overtaken(); }
  bool is_held() const override { return lease_->is_held(); }

  bool renew() override {
    refuse_replaced();
    if (is_held()) return false;
    lease_->acquire();
    return true;
  }

 private:
  void release() noexcept {
    lease_->release();
    held_.remove(run_);
  }

  HeldRuns& held_;
  const std::string run_;
  const std::shared_ptr<Lease> lease_;
};

}  // namespace headrace
