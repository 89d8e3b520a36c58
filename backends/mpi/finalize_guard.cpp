#include "mpi/finalize_guard.h"

#include <array>
#include <atomic>
#include <mutex>

#include "base/errors.h"
#include "base/process.h"

namespace headrace::mpi {
namespace {

struct FinalizeLock {
  std::shared_mutex mutex;
  std::atomic<bool> closed = false;
};

}  // namespace

void check(int code, const char* call) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> words{};
  int length = 0;
  if (MPI_Error_string(code, words.data(), &length) != MPI_SUCCESS)
    fail(Kind::device, call, " failed with code ", code);
  fail(Kind::device, call, " failed: ", words.data());
}

FinalizeGuard::FinalizeGuard() : lock_(per_process<FinalizeLock>().mutex) {
  if (per_process<FinalizeLock>().closed)
    fail(Kind::invalid, "MPI has been finalised; wait for a group's calls before MPI_Finalize");
}

void FinalizeGuard::end() {
  auto& lock = per_process<FinalizeLock>();
  lock.closed = true;
  const std::scoped_lock drained(lock.mutex);
}

int thread_level() {
  int level = MPI_THREAD_SINGLE;
  check(MPI_Query_thread(&level), "MPI_Query_thread");
  return level;
}

}  // namespace headrace::mpi
