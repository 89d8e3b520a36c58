// Writes the JSON file of a trace.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "base/descriptor.h"

namespace headrace::timeline {

// Appends events to a file that is valid JSON after every write, so that a killed job leaves a
// readable trace. Every error names the path.
class TraceFile {
 public:
  // Creates or replaces the file. It throws if another process is writing a trace to it.
  TraceFile(std::filesystem::path path, std::string_view first_event);
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile();

  void append(std::string lines);

 private:
  [[nodiscard]] int open() const;
  // These two return an errno, or 0 on success.
  [[nodiscard]] int write_at_end(std::string_view bytes) const;
  [[nodiscard]] int truncate_at_end() const;
  void check(int code) const;

  std::filesystem::path path_;
  Descriptor descriptor_;
  std::uint64_t end_ = 0;  // This is the offset just past the last event.
};

}  // namespace headrace::timeline
