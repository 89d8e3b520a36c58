#include "trace/chrome_trace_encoder.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/errors.h"

namespace headrace::timeline {
namespace {

using Json = nlohmann::json;

// Each rank has its own range of row ids, because Perfetto identifies a thread by its id alone.
constexpr std::int64_t row_ids_per_rank = 10'000;

// Returns Unix time minus steady time. The thread may be preempted between reading the two clocks,
// so this uses the closest of several pairs of readings.
std::chrono::nanoseconds unix_time_offset() {
  std::chrono::nanoseconds difference{};
  auto closest = Clock::duration::max();
  for (int reading = 0; reading < 5; ++reading) {
    const auto before = Clock::now();
    const auto unix_time = std::chrono::system_clock::now().time_since_epoch();
    const auto gap = Clock::now() - before;
    if (gap < closest) difference = unix_time - (before + gap / 2).time_since_epoch();
    closest = std::min(closest, gap);
  }
  return difference;
}

std::string line_of(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

Json metadata_event(const char* what, std::int64_t process_id, const std::string& name) {
  return {{"ph", "M"}, {"name", what}, {"pid", process_id}, {"args", {{"name", name}}}};
}

}  // namespace

ChromeTraceEncoder::ChromeTraceEncoder(int rank)
    : rank_(rank),
      process_id_(std::int64_t{rank} + 1),  // Perfetto reserves 0 for the idle task.
      last_row_id_(process_id_ * row_ids_per_rank),
      to_unix_time_(unix_time_offset()) {}

std::string ChromeTraceEncoder::first() const {
  return line_of(metadata_event("process_name", process_id_, text("rank ", rank_)));
}

std::string ChromeTraceEncoder::lines_for(const EventList& events) {
  std::string lines;
  events.for_each([&](const TraceEvent& event) { add(event, lines); });
  if (events.dropped > 0) {
    const auto now = Clock::now();
    add({"trace", text(events.dropped, " slices dropped"), now, now, 0, true}, lines);
  }
  return lines;
}

void ChromeTraceEncoder::add(const TraceEvent& event, std::string& lines) {
  const std::int64_t begin = microseconds_at(event.begin);
  const std::int64_t end = std::max(begin, microseconds_at(event.end));
  Json json;
  json["ph"] = "X";
  json["name"] = event.name;
  json["pid"] = process_id_;
  json["tid"] = place(event.track, begin, end, lines);
  json["ts"] = begin;
  json["dur"] = end - begin;
  if (event.bytes > 0) json["args"]["bytes"] = event.bytes;
  if (event.failed) json["args"]["failed"] = true;
  lines.append(",").append(line_of(json));
}

std::int64_t ChromeTraceEncoder::place(std::string_view track, std::int64_t begin, std::int64_t end,
                                       std::string& lines) {
  auto found = tracks_.find(track);
  if (found == tracks_.end()) found = tracks_.try_emplace(std::string(track)).first;
  std::vector<NumberedRow>& rows = found->second;
  for (auto& [id, row] : rows) {
    if (row.try_insert(begin, end)) return id;
  }
  Json json = metadata_event("thread_name", process_id_,
                             rows.empty() ? found->first : text(track, " (", rows.size() + 1, ")"));
  json["tid"] = ++last_row_id_;
  lines.append(",").append(line_of(json));
  rows.push_back({last_row_id_});
  rows.back().row.try_insert(begin, end);
  return last_row_id_;
}

// Both ends of an event are rounded down, which keeps nested events nested. A double could not hold
// finer times.
std::int64_t ChromeTraceEncoder::microseconds_at(Clock::time_point time) const {
  const auto unix_time = std::max(time, opened_).time_since_epoch() + to_unix_time_;
  return std::chrono::floor<std::chrono::microseconds>(unix_time).count();
}

}  // namespace headrace::timeline
