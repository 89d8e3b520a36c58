// Records a timeline of the library's work.
#pragma once

#include <chrono>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

namespace headrace {

// While it is open, a trace records the work of this process's streams and threads to a file that
// Perfetto reads. A process has one trace at a time, and a forked child is not recorded in its
// parent's trace.
class Trace {
 public:
  // Records its own lifetime on the calling thread's track, if a trace is open.
  class Span {
   public:
    explicit Span(std::string name);
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;
    ~Span();

   private:
    std::string name_;
    std::optional<std::chrono::steady_clock::time_point> begin_;
    int exceptions_;  // This is the number of uncaught exceptions at construction.
  };

  // Opens a trace, creating missing folders and replacing an existing file. For rank 3,
  // "trace.json" becomes "trace.rank3.json". The rank defaults to the launcher's if the job has
  // several ranks.
  explicit Trace(const std::filesystem::path& path, std::optional<int> rank = {});
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  // Closes the trace, and prints any error that `close` would have thrown.
  ~Trace();

  [[nodiscard]] const std::filesystem::path& path() const noexcept { return path_; }

  // Finishes the file, and returns the number of events that were dropped because writing could not
  // keep up. It does not wait for pending work, which is left out. It throws if a write has failed.
  std::size_t close();

 private:
  class Recorder;

  std::filesystem::path path_;
  std::unique_ptr<Recorder> recorder_;
};

}  // namespace headrace
