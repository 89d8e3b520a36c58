#include "trace/trace_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <tuple>
#include <utility>

#include "base/errors.h"

namespace headrace::timeline {
namespace {

// `merge_traces` in Python also depends on these two lines.
constexpr std::string_view opening = "{\"traceEvents\":[\n";
constexpr std::string_view closing = "]}\n";

}  // namespace

TraceFile::TraceFile(std::filesystem::path path, std::string_view first_event)
    : path_(std::move(path)), descriptor_(open()) {
  // Any error other than EWOULDBLOCK means that the file system has no locks.
  if (flock(descriptor_.number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail(Kind::invalid, "another process is writing a trace to ", path_.native(),
         "; give each its own rank, or its own path");
  }
  check(truncate_at_end());
  append(text(opening, first_event));
}

// The lock is released explicitly, because a forked child that shares the descriptor would keep it.
TraceFile::~TraceFile() { std::ignore = flock(descriptor_.number(), LOCK_UN); }

int TraceFile::open() const {
  std::error_code error;
  create_directories(path_.parent_path(), error);
  check(error.value());
  // Without O_NONBLOCK, opening a pipe that has no reader would hang.
  const int number = ::open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666);
  if (number < 0) check(errno);
  return number;
}

void TraceFile::append(std::string lines) {
  if (lines.empty()) return;
  const std::size_t bytes = lines.size();
  const int code = write_at_end(lines.append(closing));
  if (code != 0 && truncate_at_end() == 0)
    std::ignore = write_at_end(closing);  // This keeps the earlier events readable.
  check(code);
  end_ += bytes;
}

int TraceFile::write_at_end(std::string_view bytes) const {
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t written = pwrite(descriptor_.number(), bytes.data() + done, bytes.size() - done,
                                   static_cast<off_t>(end_ + done));
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) return written < 0 ? errno : EIO;
    done += static_cast<std::size_t>(written);
  }
  return 0;
}

int TraceFile::truncate_at_end() const {
  // EINVAL means that the file has no length, as with /dev/null.
  const bool is_truncated = ftruncate(descriptor_.number(), static_cast<off_t>(end_)) == 0;
  return is_truncated || errno == EINVAL ? 0 : errno;
}

void TraceFile::check(int code) const {
  if (code == 0) return;
  throw Error(
      Kind::storage,
      text("cannot write a trace to ", path_.native(), ": ", std::generic_category().message(code)),
      code);
}

}  // namespace headrace::timeline
