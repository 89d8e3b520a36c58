#include "comm/shm/engine.h"

#include <utility>

#include "base/errors.h"
#include "comm/shm/collectives.h"
#include "comm/shm/shm_p2p.h"

namespace headrace::shm {
namespace {

class ShmEngine final : public Engine {
 public:
  ShmEngine(std::unique_ptr<Segment> segment, Members members)
      : peers_(std::move(segment), std::move(members)) {}

  [[nodiscard]] Traits traits() const noexcept override {
    return {.name = "shared memory", .takes_pieces = true};
  }
  [[nodiscard]] bool reduces(DType, Reduction) const noexcept override { return true; }

  void run(Call& call) override {
    peers_.throw_if_aborted();
    if (call.operation == Operation::send) return p2p_.send(call);
    if (call.operation == Operation::receive) return p2p_.receive(call);
    collectives_.run(call);
  }

  void check() override { peers_.check_all(); }

  void abort(const std::exception_ptr& cause) noexcept override {
    // If no record can be published, the other ranks run into their timeout.
    attempt([&] { peers_.publish_abort(cause); });
  }

 private:
  ShmPeers peers_;
  Collectives collectives_{peers_};
  ShmP2p p2p_{peers_};
};

}  // namespace

std::unique_ptr<Engine> make_engine(std::unique_ptr<Segment> segment, Members members) {
  return std::make_unique<ShmEngine>(std::move(segment), std::move(members));
}

}  // namespace headrace::shm
