#include "headrace/trace.h"

#include <exception>
#include <iostream>
#include <mutex>
#include <thread>
#include <utility>

#include "base/errors.h"
#include "base/launcher_env.h"
#include "base/process.h"
#include "trace/chrome_trace_encoder.h"
#include "trace/trace_buffer.h"
#include "trace/trace_file.h"

namespace headrace {
namespace {

using Path = std::filesystem::path;

// Events are written this often, so a killed job loses about this much of its trace.
constexpr std::chrono::milliseconds write_interval{250};

std::optional<int> launchers_rank() {
  const auto launch = multi_rank_launcher_env();
  return launch && launch->rank >= 0 ? launch->rank : std::nullopt;
}

Path file_for(const Path& given, std::optional<int> rank) {
  if (given.native().find('\0') != std::string::npos || !given.has_filename()) {
    fail(Kind::invalid, "a trace needs the name of a file, and '", given.native(),
         "' is not one; pass a path such as trace.json");
  }
  Path path = absolute(given);
  std::error_code unknown;  // Opening the file reports any such error.
  if (is_directory(path, unknown)) {
    fail(Kind::invalid, "a trace needs the name of a file, and ", path.native(),
         " is a folder; add a file name such as trace.json");
  }
  if (!rank) return path;
  if (*rank < 0) fail(Kind::invalid, "the rank of a trace must be 0 or more, not ", *rank);
  return path.replace_extension(text(".rank", *rank, path.extension().native()));
}

// Ensures that a process has only one open trace at a time.
class TraceLock {
 public:
  explicit TraceLock(const Path& path) {
    const std::scoped_lock lock(holder_.mutex);
    if (!holder_.path.empty()) {
      fail(Kind::invalid, "this process is already writing a trace to ", holder_.path.native(),
           ", and traces do not nest; mark a part of it with a span");
    }
    holder_.path = path;
  }
  TraceLock(const TraceLock&) = delete;
  TraceLock& operator=(const TraceLock&) = delete;
  ~TraceLock() {
    const std::scoped_lock lock(holder_.mutex);
    holder_.path.clear();
  }

 private:
  struct Holder {
    std::mutex mutex;
    Path path;
  };

  Holder& holder_ = per_process<Holder>();
};

}  // namespace

// Writes buffered events to the file, on a thread of its own.
class Trace::Recorder {
 public:
  Recorder(const Path& path, int rank)
      : lock_(path), encoder_(rank), file_(path, encoder_.first()) {
    buffer_.open();
    if (const auto failure =
            attempt([&] { writer_ = start_thread("hr-trace", [&] { write(); }); })) {
      buffer_.close();
      std::rethrow_exception(failure);
    }
  }

  [[nodiscard]] bool inherited() const noexcept { return owner_process_.inherited(); }

  // Writes the remaining events, and returns how many were dropped. Call it exactly once, before
  // destruction.
  std::size_t finish() {
    buffer_.close();
    writer_.join();
    if (failure_) std::rethrow_exception(failure_);
    return dropped_;
  }

 private:
  void write() {
    timeline::EventList events;
    for (bool more = true; more;) {
      more = buffer_.take(events, write_interval);
      dropped_ += events.dropped;
      if (!failure_) failure_ = attempt([&] { file_.append(encoder_.lines_for(events)); });
    }
  }

  OwnerProcess owner_process_;
  TraceLock lock_;
  timeline::ChromeTraceEncoder encoder_;
  timeline::TraceFile file_;
  timeline::TraceBuffer& buffer_ = per_process<timeline::TraceBuffer>();
  std::size_t dropped_ = 0;
  std::exception_ptr failure_;
  std::thread writer_;
};

Trace::Trace(const Path& path, std::optional<int> rank) {
  if (!rank) rank = launchers_rank();
  path_ = file_for(path, rank);
  recorder_ = std::make_unique<Recorder>(path_, rank.value_or(0));
}

Trace::~Trace() {
  try {
    close();
  } catch (const std::exception& error) {
    std::cerr << "headrace: " << error.what() << '\n';
  }
}

std::size_t Trace::close() {
  std::unique_ptr<Recorder> recorder = std::move(recorder_);
  if (!recorder) return 0;
  if (!recorder->inherited()) return recorder->finish();
  abandon(std::move(recorder));  // Its thread and its lock belong to the parent.
  return 0;
}

Trace::Span::Span(std::string name)
    : name_(std::move(name)), exceptions_(std::uncaught_exceptions()) {
  if (timeline::is_on()) begin_ = timeline::Clock::now();
}

Trace::Span::~Span() {
  if (!begin_) return;
  const bool failed = std::uncaught_exceptions() > exceptions_;
  timeline::note({{}, name_, *begin_, timeline::Clock::now(), 0, failed});
}

}  // namespace headrace
