#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "storage/object/bucket.h"

namespace headrace {

// The right to change one run's head. A writer gets it by putting its own name in the head, and
// every later change is conditional on the version before. So a writer that has been replaced can
// change nothing, whatever the clocks say.
//
// Whether the earlier writer is still alive decides only if a new one may replace it. A process of
// this machine is asked about directly. One of another machine shows that it lives by writing the
// lease object at intervals.
class Lease : public std::enable_shared_from_this<Lease> {
 public:
  Lease(Bucket& bucket, std::string run);

  // Takes the run, or throws if a live writer has it. If that writer is on another machine and has
  // only just died, this waits for its lease to end.
  void acquire();
  // Frees the run at once for the next writer, if the store can be reached.
  void release() noexcept;

  // These three make no request. They go by the latest head that this process has seen.
  [[nodiscard]] bool is_held() const;
  [[nodiscard]] bool is_named_in(const Head* head) const noexcept;
  // Throws if another writer has taken the run.
  void refuse_overtaken() const;

  // Applies `change` to the head, durably. It may be called again, on a later version. If this
  // throws, the change may still be made, but only before the next one that succeeds.
  void update(const std::function<void(Head&)>& change);

  // Makes sure that no earlier `update` that threw can still take effect.
  void settle();

  // Returns whether another process seems to be writing to the run. It does not wait.
  static bool is_held_by_another_process(Bucket& bucket, const std::string& run);

 private:
  [[nodiscard]] std::shared_ptr<const Head> latest_head() const;
  [[nodiscard]] std::shared_ptr<const Head> current_head() const;
  void refuse_live_writer(const Head& head) const;
  void refuse_lax_server(const Head& head) const;
  bool replace(const std::shared_ptr<const Head>& old, Head next);
  void renew_until_released();

  Bucket& bucket_;
  const std::string run_;
  const Head::Writer self_;

  std::mutex update_mutex_;  // It is held during requests.
  Bucket::Clock::time_point last_write_;
  std::atomic<bool> is_in_doubt_ = false;  // The latest write has failed, and may yet arrive.

  std::mutex mutex_;
  std::condition_variable released_;
  bool is_released_ = false;
};

}  // namespace headrace
