#include "mpi/store.h"

#include "base/errors.h"
#include "comm/common/prefix_store.h"
#include "mpi/engine.h"
#include "mpi/finalize_guard.h"

namespace headrace::mpi {
namespace {

constexpr int post_tag = 0;
// Every MPI implementation supports tags up to this value.
constexpr std::size_t portable_tags = 32767;
// MPI moves nothing between calls, so `post` polls until its message is sent. It polls only this
// long, since the receiver may be busy elsewhere.
constexpr std::chrono::milliseconds sending_time{100};

std::string exit_key(int rank) { return text("left/", rank); }

void check_thread() {
  int is_main = 0;
  check(MPI_Is_thread_main(&is_main), "MPI_Is_thread_main");
  if (is_main == 0 && thread_level() < MPI_THREAD_SERIALIZED)
    fail(Kind::invalid, "MPI was initialised for its main thread alone, so form groups there");
}

class RankSet {
 public:
  RankSet() = default;
  RankSet(const RankSet&) = delete;
  RankSet& operator=(const RankSet&) = delete;
  ~RankSet() {
    if (handle != MPI_GROUP_NULL) std::ignore = MPI_Group_free(&handle);  // at worst a leak
  }

  MPI_Group handle = MPI_GROUP_NULL;
};

}  // namespace

Store::Store(MPI_Comm comm) {
  check_thread();
  int joins_two_groups = 0;
  if (comm != MPI_COMM_NULL)
    check(MPI_Comm_test_inter(comm, &joins_two_groups), "MPI_Comm_test_inter");
  if (comm == MPI_COMM_NULL || joins_two_groups != 0)
    fail(Kind::invalid, "a group needs an intra-communicator that this rank is in");
  check(MPI_Comm_rank(comm, &rank_), "MPI_Comm_rank");
  check(MPI_Comm_size(comm, &size_), "MPI_Comm_size");
  check(MPI_Comm_idup(comm, &comm_, &duplication_), "MPI_Comm_idup");
}

bool Store::all_have_joined() {
  if (duplication_ == MPI_REQUEST_NULL) return true;
  int done = 0;
  check(MPI_Test(&duplication_, &done, MPI_STATUS_IGNORE), "MPI_Comm_idup");
  if (done != 0)
    check(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  return done != 0;
}

// The exit key is a rank's last post, so once every rank's has arrived, no post is left unreceived.
bool Store::all_have_left() {
  if (!all_have_joined()) return false;
  if (!values_.contains(exit_key(rank_))) send(exit_key(rank_), "");
  make_progress();
  return outgoing_.empty() && remaining_ranks().empty();
}

std::vector<int> Store::remaining_ranks() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_ && duplication_ == MPI_REQUEST_NULL; ++rank) {
    if (!values_.contains(exit_key(rank))) ranks.push_back(rank);
  }
  return ranks;
}

void Store::post(const std::string& key, const std::string& value) {
  const FinalizeGuard guard;
  check_thread();
  const std::scoped_lock lock(mutex_);
  send(key, value);
  poll_until(sending_time, [this] {
    make_progress();
    return outgoing_.empty();
  });
}

std::optional<std::string> Store::read(const std::string& key) {
  const FinalizeGuard guard;
  check_thread();
  const std::scoped_lock lock(mutex_);
  make_progress();
  const auto found = values_.find(key);
  return found == values_.end() ? std::nullopt : std::optional(found->second);
}

void Store::send(const std::string& key, const std::string& value) {
  values_[key] = value;
  auto& [message, requests] = outgoing_.emplace_back(Outgoing{key + '\0' + value});
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_) continue;
    check(MPI_Isend(message.data(), static_cast<int>(message.size()), MPI_BYTE, rank, post_tag,
                    comm_, &requests.emplace_back(MPI_REQUEST_NULL)),
          "MPI_Isend");
  }
}

void Store::make_progress() {
  // A probe that finds nothing may still have brought in a message for the next.
  for (int misses = 0; misses < 2;) {
    int found = 0;
    MPI_Status status;
    check(MPI_Iprobe(MPI_ANY_SOURCE, post_tag, comm_, &found, &status), "MPI_Iprobe");
    misses = found == 0 ? misses + 1 : 0;
    if (found == 0) continue;
    int bytes = 0;
    check(MPI_Get_count(&status, MPI_BYTE, &bytes), "MPI_Get_count");
    std::string message(static_cast<std::size_t>(bytes), '\0');
    check(MPI_Recv(message.data(), bytes, MPI_BYTE, status.MPI_SOURCE, post_tag, comm_,
                   MPI_STATUS_IGNORE),
          "MPI_Recv");
    const std::size_t end_of_key = message.find('\0');
    values_[message.substr(0, end_of_key)] = message.substr(end_of_key + 1);
  }
  outgoing_.remove_if([](Outgoing& each) {
    int done = 0;
    check(MPI_Testall(static_cast<int>(each.requests.size()), each.requests.data(), &done,
                      MPI_STATUSES_IGNORE),
          "MPI_Testall");
    return done != 0;
  });
}

std::unique_ptr<Engine> Store::network(std::span<const int> ranks, const std::string& name) {
  const FinalizeGuard guard;
  if (thread_level() < MPI_THREAD_MULTIPLE) {
    fail(Kind::invalid,
         "these ranks cannot share memory, so MPI must carry their tensors: initialise it with "
         "MPI_Init_thread and MPI_THREAD_MULTIPLE, or leave that to headrace::mpi::world");
  }
  RankSet all;
  RankSet chosen;
  check(MPI_Comm_group(comm_, &all.handle), "MPI_Comm_group");
  check(MPI_Group_incl(all.handle, static_cast<int>(ranks.size()), ranks.data(), &chosen.handle),
        "MPI_Group_incl");
  // The tag tells apart groups that several threads form at once. Open MPI sends messages with it,
  // so it must differ from `post_tag`.
  const int tag = post_tag + 1 + static_cast<int>(std::hash<std::string>()(name) % portable_tags);
  return make_engine(comm_, chosen.handle, tag);
}

}  // namespace headrace::mpi
