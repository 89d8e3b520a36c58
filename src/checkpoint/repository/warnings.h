#pragma once

#include <functional>
#include <iostream>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace headrace {

using WarningSink = std::function<void(const std::string&)>;

// Returns the message to `sink`, or prints it if there is none.
inline void warn_through(const WarningSink& sink, const std::string& message) {
  if (sink) return sink(message);
  std::cerr << "headrace: " << message << '\n';
}

// Holds the warnings of background work until the caller's next call. It is thread-safe.
class PendingWarnings {
 public:
  void add(std::string message) {
    const std::scoped_lock lock(mutex_);
    messages_.push_back(std::move(message));
  }

  // Only the first warning on each topic is kept.
  void add_once(const std::string& topic, std::string message) {
    const std::scoped_lock lock(mutex_);
    if (topics_.insert(topic).second) messages_.push_back(std::move(message));
  }

  // The sink may throw. The messages after that one stay for the next call.
  void deliver(const WarningSink& sink) {
    for (std::unique_lock lock(mutex_); !messages_.empty(); lock.lock()) {
      const std::string message = std::move(messages_.front());
      messages_.erase(messages_.begin());
      lock.unlock();
      warn_through(sink, message);
    }
  }

 private:
  std::mutex mutex_;
  std::set<std::string> topics_;
  std::vector<std::string> messages_;
};

}  // namespace headrace
