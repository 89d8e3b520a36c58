// Starts MPI, and finalises it without waiting for ever on a rank that has failed.
#include "headrace/mpi.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <mutex>
#include <numeric>
#include <utility>

#include "base/errors.h"
#include "base/process.h"
#include "base/rank_owner.h"
#include "comm/common/group_status.h"
#include "comm/common/prefix_store.h"
#include "comm/common/wait_notice.h"
#include "mpi/finalize_guard.h"
#include "mpi/store.h"

namespace headrace::mpi {
namespace {

using std::chrono::nanoseconds;

struct Joined {
  std::shared_ptr<Store> store;
  Members members;
  nanoseconds timeout;
};

// The groups that this process has joined. A forked child gets its own session, which is empty.
struct Session {
  std::mutex mutex;
  bool finalises = false;
  std::vector<Joined> joined;
};

bool query_flag(int (*query)(int*), const char* name) {
  int flag = 0;
  check(query(&flag), name);
  return flag != 0;
}

bool is_finalised() { return query_flag(MPI_Finalized, "MPI_Finalized"); }
bool is_initialised() { return query_flag(MPI_Initialized, "MPI_Initialized"); }

void wait_for_all_ranks(const std::vector<Joined>& joined) {
  const auto start = std::chrono::steady_clock::now();
  WaitNotice notice;
  poll_until(nanoseconds::max(), [&] {
    bool all_left = true;
    for (const auto& [store, members, timeout] : joined) {
      if (store->all_have_left()) continue;
      all_left = false;
      if (notice.is_due(std::chrono::steady_clock::now() - start)) {
        notice.print(members, store->remaining_ranks(), "MPI_Finalize",
                     any_group_has_failed() ? timeout : nanoseconds::max());
      }
      if (any_group_has_failed() && std::chrono::steady_clock::now() - start >= timeout) {
        throw members.rank_error(store->remaining_ranks(),
                                 text("did not come to MPI_Finalize within ", in_seconds(timeout),
                                      ", after a group failed"));
      }
    }
    return all_left;
  });
}

// Runs at the start of MPI_Finalize, which first deletes the attributes of MPI_COMM_SELF.
int before_finalize(MPI_Comm /*self*/, int /*key*/, void* /*value*/, void* /*state*/) try {
  FinalizeGuard::end();
  wait_for_all_ranks(per_process<Session>().joined);
  return MPI_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << text("headrace: ", error.what(), "; aborting the job\n");
  return MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
}

void watch_for_finalize() {
  int key = MPI_KEYVAL_INVALID;
  check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, before_finalize, &key, nullptr),
        "MPI_Comm_create_keyval");
  check(MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr), "MPI_Comm_set_attr");
}

void finalise_at_exit() try {
  if (per_process<Session>().finalises && !is_finalised()) check(MPI_Finalize(), "MPI_Finalize");
} catch (const std::exception& error) {
  std::cerr << text("headrace: ", error.what(), "\n");
}

Joined join(MPI_Comm comm, const GroupOptions& options) {
  if (!is_initialised() || is_finalised())
    fail(Kind::invalid, "a group can be formed only between MPI_Init and MPI_Finalize");
  if (options.timeout.count() <= 0)
    fail(Kind::invalid, "a group's timeout must be positive, not ", in_seconds(options.timeout));
  const FinalizeGuard guard;
  auto& session = per_process<Session>();
  const std::scoped_lock lock(session.mutex);
  const auto store = std::make_shared<Store>(comm);
  Members members{store->rank(), options.job_ranks};
  if (members.size() != store->size()) {
    members.job_ranks.resize(static_cast<std::size_t>(store->size()));
    std::iota(members.job_ranks.begin(), members.job_ranks.end(), 0);
  }
  session.joined.push_back({store, std::move(members), options.timeout});
  if (session.joined.size() == 1) watch_for_finalize();
  return session.joined.back();
}

}  // namespace

Group group(MPI_Comm comm, GroupOptions options) {
  const Joined joined = join(comm, options);
  try {
    const auto start = std::chrono::steady_clock::now();
    WaitNotice notice;
    const auto all_have_joined = [&] {
      if (options.interrupt) options.interrupt();
      if (notice.is_due(std::chrono::steady_clock::now() - start)) {
        notice.print(joined.members, {}, "the forming of a group", options.timeout);
      }
      const FinalizeGuard guard;
      return joined.store->all_have_joined();
    };
    if (!poll_until(options.timeout, all_have_joined)) {
      throw joined.members.rank_error(
          {}, text("did not join the group before the timeout of ", in_seconds(options.timeout)));
    }
  } catch (...) {
    note_group_failure();
    throw;
  }
  return {joined.store, joined.store->rank(), joined.store->size(), std::move(options)};
}

Group world(GroupOptions options) {
  auto& session = per_process<Session>();
  if (const std::scoped_lock lock(session.mutex); !is_initialised()) {
    if (const auto owner = find_rank_ancestors().owner) {
      fail(Kind::invalid, "this process has inherited the launcher's variables from process ",
           *owner,
           ", which is that rank; form the group there, or start this program with its own mpirun");
    }
    claim_rank();
    int provided = MPI_THREAD_SINGLE;
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided), "MPI_Init_thread");
    session.finalises = true;
    if (std::atexit(finalise_at_exit) != 0) fail(Kind::memory, "cannot register an exit handler");
  }
  return group(MPI_COMM_WORLD, std::move(options));
}

}  // namespace headrace::mpi
