// With HEADRACE_CHECK=1, finds tasks that touch the same bytes with no order between them. It keeps
// a vector clock for each, built from the waits that were really placed, and knows nothing of why.
#pragma once

#include <cstdint>
#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/range_set.h"

namespace headrace {

// What one operation touches.
struct Touch {
  std::string who;  // its name and stream
  RangeSet reads;
  RangeSet writes;

  bool collides_with(Touch& other);
};

// Prints the report, since nobody may look at the task, and gives it as an error.
std::exception_ptr report_race(const Touch& earlier, const Touch& later);

class RaceCheck {
 public:
  static bool is_on() noexcept;

  // A task. Its fields are the check's.
  struct Actor {
    std::string stream;
    std::uint64_t number = 0;
    std::map<std::string, std::uint64_t> clock;  // the last task of each stream that it follows
    std::vector<Touch> touches;
  };
  using ActorPtr = std::shared_ptr<Actor>;

  // The next task of a stream, which also follows `earlier`.
  ActorPtr begin(const std::string& stream, std::span<const ActorPtr> earlier);
  // Gives the report if this races with a task that has not ended.
  std::exception_ptr touch(Actor& actor, Touch touch);
  // The same for the task that `stream` is running.
  std::exception_ptr touch_running(const std::string& stream, Touch touch);
  // All that it followed has ended too.
  void end(const Actor& actor);

 private:
  std::exception_ptr add(Actor& actor, Touch touch);

  std::mutex mutex_;
  std::uint64_t begun_ = 0;
  std::map<std::string, std::deque<ActorPtr>> pending_;  // by stream
};

}  // namespace headrace
