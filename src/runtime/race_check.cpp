#include "runtime/race_check.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <ranges>
#include <utility>

#include "base/errors.h"

namespace headrace {
namespace {

bool follows(const RaceCheck::Actor& later, const RaceCheck::Actor& earlier) {
  const auto seen = later.clock.find(earlier.stream);
  return seen != later.clock.end() && seen->second >= earlier.number;
}

}  // namespace

bool Touch::collides_with(Touch& other) {
  return writes.intersects(other.writes) || writes.intersects(other.reads) ||
         reads.intersects(other.writes);
}

std::exception_ptr report_race(const Touch& earlier, const Touch& later) {
  const std::string report =
      text("race: ", earlier.who, " and ", later.who,
           " touch the same bytes, one of them writes, and nothing orders them; an operation has "
           "to list all that it reads and writes");
  std::cerr << text("headrace: ", report, "\n");
  return attempt([&] { fail(Kind::invalid, report); });
}

bool RaceCheck::is_on() noexcept {
  static const bool on = [] {
    const char* value = std::getenv("HEADRACE_CHECK");
    return value != nullptr && *value != '\0' && std::string_view(value) != "0";
  }();
  return on;
}

auto RaceCheck::begin(const std::string& stream, std::span<const ActorPtr> earlier) -> ActorPtr {
  auto actor = std::make_shared<Actor>();
  const std::scoped_lock lock(mutex_);
  const auto follow = [&](const Actor& other) {
    for (const auto& [name, number] : other.clock) {
      if (!pending_.contains(name)) continue;
      std::uint64_t& seen = actor->clock[name];
      seen = std::max(seen, number);
    }
  };
  for (const ActorPtr& other : earlier) {
    if (other) follow(*other);
  }
  auto& line = pending_[stream];
  if (!line.empty()) follow(*line.back());
  actor->stream = stream;
  actor->number = actor->clock[stream] = ++begun_;
  return line.emplace_back(std::move(actor));
}

std::exception_ptr RaceCheck::touch(Actor& actor, Touch touch) {
  const std::scoped_lock lock(mutex_);
  return add(actor, std::move(touch));
}

std::exception_ptr RaceCheck::touch_running(const std::string& stream, Touch touch) {
  const std::scoped_lock lock(mutex_);
  const auto line = pending_.find(stream);
  return line == pending_.end() ? nullptr : add(*line->second.front(), std::move(touch));
}

std::exception_ptr RaceCheck::add(Actor& actor, Touch touch) {
  if (touch.reads.empty() && touch.writes.empty()) return nullptr;
  for (const auto& [stream, line] : pending_) {
    for (const ActorPtr& other : std::views::reverse(line)) {
      if (follows(actor, *other)) break;
      if (follows(*other, actor)) continue;
      for (Touch& theirs : other->touches) {
        if (touch.collides_with(theirs)) return report_race(theirs, touch);
      }
    }
  }
  actor.touches.push_back(std::move(touch));
  return nullptr;
}

void RaceCheck::end(const Actor& actor) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [stream, number] : actor.clock) {
    const auto found = pending_.find(stream);
    if (found == pending_.end()) continue;
    auto& line = found->second;
    while (!line.empty() && line.front()->number <= number) line.pop_front();
    if (line.empty()) pending_.erase(found);
  }
}

}  // namespace headrace
