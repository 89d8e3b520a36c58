#include "graph/stream_lease.h"

#include <map>
#include <mutex>
#include <tuple>

#include "base/errors.h"
#include "base/process.h"

namespace headrace::graph {
namespace {

class IdleStreams {
 public:
  Stream take(Device device, int priority) {
    {
      const std::scoped_lock lock(mutex_);
      if (auto found = idle_.extract(key(device, priority))) return found.mapped();
    }
    return Stream(device, priority, "program");
  }

  void give(const Stream& stream, int priority) {
    const std::scoped_lock lock(mutex_);
    idle_.emplace(key(stream.device(), priority), stream);
  }

 private:
  using Key = std::tuple<const hr_backend*, int, int>;
  static Key key(Device device, int priority) {
    return {&device.backend(), device.index(), priority};
  }

  std::mutex mutex_;
  std::multimap<Key, Stream> idle_;
};

}  // namespace

StreamLease::StreamLease(Device device, int priority)
    : stream(per_process<IdleStreams>().take(device, priority)), priority_(priority) {}

StreamLease::~StreamLease() {
  std::ignore = attempt([this] { per_process<IdleStreams>().give(stream, priority_); });
}

}  // namespace headrace::graph
