// The linker sends the library's file-system calls through here, in this suite alone.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace headrace::test {

struct Call {
  std::string name;
  std::filesystem::path path;
  std::filesystem::path target{};  // of a rename
  bool direct = false;             // it asks for O_DIRECT, or its file has it
  std::size_t offset = 0;          // of a write; or the size that a file is given
  std::string_view data{};         // of a write, or a link's target; valid during the call
};

// What a policy may answer, besides an errno with which to fail.
inline constexpr int proceed = 0;
inline constexpr int cut_short = -1;  // a read or write does only a part

// While it lives, `policy` is asked before each call, on one thread at a time.
class Interposed {
 public:
  explicit Interposed(std::function<int(const Call&)> policy);
  Interposed(const Interposed&) = delete;
  Interposed& operator=(const Interposed&) = delete;
  ~Interposed();
};

// While it lives, the library reads its list of mounts from this file.
class FakeMounts {
 public:
  explicit FakeMounts(std::filesystem::path table);
  FakeMounts(const FakeMounts&) = delete;
  FakeMounts& operator=(const FakeMounts&) = delete;
  ~FakeMounts();
};

}  // namespace headrace::test
