#include "faults/interpose.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <mutex>
#include <utility>

namespace headrace::test {
namespace {

std::mutex mutex;
std::function<int(const Call&)> current;
std::filesystem::path mount_table;

int ask(const Call& call) {
  const std::scoped_lock lock(mutex);
  return current ? current(call) : proceed;
}

std::filesystem::path path_of(int descriptor) {
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor));
}

Call call_on(const char* name, int descriptor, off_t offset = 0, std::string_view data = {}) {
  const bool direct = (fcntl(descriptor, F_GETFL) & O_DIRECT) != 0;
  return {name, path_of(descriptor), {}, direct, static_cast<std::size_t>(offset), data};
}

bool refuse(int answer) {
  if (answer > 0) errno = answer;
  return answer > 0;
}

bool refused(const Call& call) { return refuse(ask(call)); }

std::size_t part_of(std::size_t bytes, int answer) {
  if (answer != cut_short) return bytes;
  return bytes > 4096 ? 4096 : (bytes + 1) / 2;  // direct I/O takes the first, and not the second
}

}  // namespace

Interposed::Interposed(std::function<int(const Call&)> policy) {
  const std::scoped_lock lock(mutex);
  current = std::move(policy);
}

Interposed::~Interposed() {
  const std::scoped_lock lock(mutex);
  current = nullptr;
}

FakeMounts::FakeMounts(std::filesystem::path table) {
  const std::scoped_lock lock(mutex);
  mount_table = std::move(table);
}

FakeMounts::~FakeMounts() {
  const std::scoped_lock lock(mutex);
  mount_table.clear();
}

extern "C" {

// Only for files that were written. As in Linux, the file is closed even if the call fails.
int __real_close(int file);
int __wrap_close(int file) {
  const bool was_written =
      (fcntl(file, F_GETFL) & O_ACCMODE) == O_WRONLY && lseek(file, 0, SEEK_CUR) >= 0;
  const int answer = was_written ? ask(call_on("close", file)) : proceed;
  const int result = __real_close(file);
  return refuse(answer) ? -1 : result;
}

FILE* __real_setmntent(const char* path, const char* mode);
FILE* __wrap_setmntent(const char* path, const char* mode) {
  const std::scoped_lock lock(mutex);
  return __real_setmntent(mount_table.empty() ? path : mount_table.c_str(), mode);
}

int __real_fallocate(int file, int mode, off_t offset, off_t bytes);
int __wrap_fallocate(int file, int mode, off_t offset, off_t bytes) {
  return refused(call_on("fallocate", file, offset + bytes))
             ? -1
             : __real_fallocate(file, mode, offset, bytes);
}

int __real_flock(int file, int operation);
int __wrap_flock(int file, int operation) {
  const bool fails = operation != LOCK_UN && refused(call_on("flock", file));
  return fails ? -1 : __real_flock(file, operation);
}

// Never passed on: the power is cut only in a model.
int __wrap_fsync(int file) { return refused(call_on("fsync", file)) ? -1 : 0; }

int __real_ftruncate(int file, off_t bytes);
int __wrap_ftruncate(int file, off_t bytes) {
  return refused(call_on("ftruncate", file, bytes)) ? -1 : __real_ftruncate(file, bytes);
}

int __real_mkdir(const char* path, mode_t mode);
int __wrap_mkdir(const char* path, mode_t mode) {
  return refused({"mkdir", path}) ? -1 : __real_mkdir(path, mode);
}

int __real_openat(int folder, const char* name, int flags, ...);
int __wrap_openat(int folder, const char* name, int flags, ...) {
  std::va_list rest;
  va_start(rest, flags);
  const mode_t mode = (flags & O_CREAT) != 0 ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  const Call call{(flags & O_CREAT) != 0 ? "create" : "open",
                  folder == AT_FDCWD ? name : path_of(folder) / name,
                  {},
                  (flags & O_DIRECT) != 0};
  const int answer = ask(call);
  // Linux makes the file before it finds that the file system has no direct I/O.
  if (answer == EINVAL && call.name == "create")
    __real_close(__real_openat(folder, name, flags, mode));
  return refuse(answer) ? -1 : __real_openat(folder, name, flags, mode);
}

ssize_t __real_pread(int file, void* data, size_t bytes, off_t offset);
ssize_t __wrap_pread(int file, void* data, size_t bytes, off_t offset) {
  const int answer = ask(call_on("read", file));
  return refuse(answer) ? -1 : __real_pread(file, data, part_of(bytes, answer), offset);
}

ssize_t __real_pwrite(int file, const void* data, size_t bytes, off_t offset);
ssize_t __wrap_pwrite(int file, const void* data, size_t bytes, off_t offset) {
  const int answer = ask(call_on("write", file, offset, {static_cast<const char*>(data), bytes}));
  return refuse(answer) ? -1 : __real_pwrite(file, data, part_of(bytes, answer), offset);
}

int __real_symlink(const char* target, const char* path);
int __wrap_symlink(const char* target, const char* path) {
  return refused({.name = "symlink", .path = path, .data = target}) ? -1
                                                                    : __real_symlink(target, path);
}

int __real_remove(const char* path);
int __wrap_remove(const char* path) { return refused({"remove", path}) ? -1 : __real_remove(path); }

int __real_rename(const char* from, const char* to);
int __wrap_rename(const char* from, const char* to) {
  return refused({"rename", from, to}) ? -1 : __real_rename(from, to);
}

int __real_renameat2(int from_folder, const char* from, int to_folder, const char* to,
                     unsigned how);
int __wrap_renameat2(int from_folder, const char* from, int to_folder, const char* to,
                     unsigned how) {
  return refused({"exchange", from, to}) ? -1
                                         : __real_renameat2(from_folder, from, to_folder, to, how);
}
}

}  // namespace headrace::test
