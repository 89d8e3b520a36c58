#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace headrace::timeline {

// A list of trace events that is whole JSON after every write, so a killed job leaves a trace too.
// Every failure names the path.
class TraceFile {
 public:
  // Throws if another process has the file open as a trace.
  TraceFile(std::filesystem::path path, std::string_view first_event);

  void append(std::string lines);

 private:
  struct Descriptor {
    explicit Descriptor(int given) : number(given) {}
    Descriptor(const Descriptor&) = delete;
    Descriptor& operator=(const Descriptor&) = delete;
    ~Descriptor();

    int number;
  };

  [[nodiscard]] int open() const;
  // These give an errno, or 0.
  [[nodiscard]] int write_at_end(std::string_view bytes) const;
  [[nodiscard]] int truncate_at_end() const;
  void check(int code) const;

  std::filesystem::path path_;
  Descriptor descriptor_;
  std::uint64_t end_ = 0;  // of the last event
};

}  // namespace headrace::timeline
