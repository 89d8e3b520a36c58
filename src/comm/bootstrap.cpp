// The ranks choose an engine in three steps, through the store.
//
// 1. Rank 0 posts an invitation. This is the random name under which it serves a shared segment.
// 2. Each other rank tries to attach to the segment. It posts an answer that consists of the name,
//    a random nonce, and the outcome.
// 3. Rank 0 posts the decision, together with all the nonces.
//
// Keys that an earlier group left behind do no harm: a stale answer lacks the current name, and a
// stale decision lacks the reader's nonce.
#include "comm/bootstrap.h"

#include <cstdlib>
#include <future>
#include <string_view>
#include <utility>

#include "base/errors.h"
#include "base/process.h"
#include "comm/checked_engine.h"
#include "comm/common/group_status.h"
#include "comm/common/wait_notice.h"
#include "comm/shm/engine.h"
#include "comm/shm/ipc_socket.h"

namespace headrace {
namespace {

// An outcome or a decision is this string if shared memory works, and otherwise the reason why it
// does not.
constexpr std::string_view attached = "seated";

class Bootstrap {
 public:
  Bootstrap(const PrefixStore& store, const Members& members, const GroupOptions& options)
      : store_(store), members_(members), options_(options) {}

  // These run the protocol on rank 0 and on the other ranks. Both return the decision.
  std::string run_root();
  std::string run_peer();

  std::string name;
  std::unique_ptr<shm::Segment> segment;

 private:
  template <typename Attach>
  std::string try_to_attach(const Attach& attach) {
    const char* setting = std::getenv("HEADRACE_SHM");
    try {
      if (setting != nullptr && setting == std::string_view("0"))
        fail(Kind::invalid, "HEADRACE_SHM is 0");
      segment = attach();
      return std::string(attached);
    } catch (const Error& error) {
      segment = nullptr;
      return text(members_.name(members_.rank), " cannot share memory: ", error.what());
    }
  }

  // Returns the nonce and outcome that `rank` posted, if it has answered the current invitation.
  [[nodiscard]] std::optional<std::string> answer_of(int rank) const {
    const auto answer = store_.read(text("answer/", rank));
    if (name.empty() || !answer || !answer->starts_with(name)) return std::nullopt;
    return answer->substr(name.size());
  }

  [[nodiscard]] std::optional<std::string> decision_for(const std::string& nonce) const {
    const auto posted = store_.read("decision/" + name);
    if (!posted || posted->find(nonce) == std::string::npos) return std::nullopt;
    return posted->substr(posted->find(':') + 1);
  }

  [[nodiscard]] std::vector<int> absent_ranks() const;
  void await(const std::function<bool()>& done) const;

  const PrefixStore& store_;
  const Members& members_;
  const GroupOptions& options_;
};

std::vector<int> Bootstrap::absent_ranks() const {
  std::vector<int> absent;
  for (int rank = 1; rank < members_.size() && !name.empty(); ++rank) {
    if (!answer_of(rank)) absent.push_back(rank);
  }
  if (absent.empty() && members_.rank != 0) absent = {0};
  return absent;
}

void Bootstrap::await(const std::function<bool()>& done) const {
  const auto start = std::chrono::steady_clock::now();
  WaitNotice notice;
  const auto step = [&] {
    if (options_.interrupt) options_.interrupt();
    if (done()) return true;
    if (notice.is_due(std::chrono::steady_clock::now() - start)) {
      notice.print(members_, absent_ranks(), "the forming of a group", options_.timeout);
    }
    return false;
  };
  if (poll_until(options_.timeout, step)) return;
  throw members_.rank_error(absent_ranks(), text("did not join the group before the timeout of ",
                                                 in_seconds(options_.timeout)));
}

std::string Bootstrap::run_root() {
  name = shm::random_name();
  std::optional<shm::FdServer> server;
  std::string decision = try_to_attach([&] {
    auto made = shm::Segment::create(name, members_.size());
    server.emplace(name, made->descriptor());
    return made;
  });
  store_.post("invitation", name);

  std::string nonces;
  int next = 1;
  await([&] {
    if (server) server->serve();
    for (; next < members_.size(); ++next) {
      const auto answer = answer_of(next);
      if (!answer) return false;
      nonces += answer->substr(0, name.size());
      if (decision == attached) decision = answer->substr(name.size());
    }
    return true;
  });
  store_.post("decision/" + name, nonces + ":" + decision);
  return decision;
}

std::string Bootstrap::run_peer() {
  const std::string nonce = shm::random_name();
  std::optional<shm::FdClient> client;
  std::optional<std::string> decision;
  bool answered = false;
  await([&] {
    // The invitation is read before the decision, because rank 0 may post the next group's
    // invitation right after this group's decision.
    const auto segment_name = store_.read("invitation");
    if (answered) decision = decision_for(nonce);
    if (decision) return true;
    if (segment_name && *segment_name != name) {
      name = *segment_name;
      client.reset();
      answered = false;
    }
    if (name.empty() || answered) return false;
    const std::string outcome = try_to_attach([&]() -> std::unique_ptr<shm::Segment> {
      if (!client) client.emplace(name);
      auto descriptor = client->receive();
      if (!descriptor) return nullptr;
      return shm::Segment::join(std::move(*descriptor), name, members_.rank, members_.size());
    });
    answered = segment || outcome != attached;
    if (answered) store_.post(text("answer/", members_.rank), name + nonce + outcome);
    return false;
  });
  return *decision;
}

// Connects the network engine. Its library blocks this thread, so another thread prints the wait
// notices.
std::unique_ptr<Engine> connect_network(const PrefixStore& store, const std::string& name,
                                        const Members& members, std::chrono::nanoseconds timeout) {
  std::promise<void> connected;
  std::thread watcher = start_thread("hr-notice", [&, ended = connected.get_future().share()] {
    const auto start = std::chrono::steady_clock::now();
    for (WaitNotice notice; ended.wait_for(wait_notice_delay() / 4) != std::future_status::ready;) {
      if (!notice.is_due(std::chrono::steady_clock::now() - start)) continue;
      notice.print(members, {}, "the connecting of a group", timeout,
                   "Every rank has joined, so check that their machines can reach each other.");
    }
  });
  std::unique_ptr<Engine> network;
  const auto failure = attempt([&] { network = store.rendezvous->network(store.ranks, name); });
  connected.set_value();
  watcher.join();
  if (failure) std::rethrow_exception(failure);
  return network;
}

}  // namespace

std::unique_ptr<Engine> bootstrap_group(PrefixStore& store, const Members& members,
                                        const GroupOptions& options) try {
  Bootstrap bootstrap(store, members, options);
  const std::string decision = members.rank == 0 ? bootstrap.run_root() : bootstrap.run_peer();
  store.prefix = text("headrace/", bootstrap.name, "/");
  if (decision == attached) return shm::make_engine(std::move(bootstrap.segment), members);

  bootstrap.segment = nullptr;
  auto network = connect_network(store, bootstrap.name, members, options.timeout);
  if (!network)
    fail(Kind::device, decision, "; the rendezvous has no network engine to use instead");
  return make_checked_engine(std::move(network), store, members);
} catch (...) {
  note_group_failure();
  throw;
}

}  // namespace headrace
