#include "comm/shm/engine.h"

#include <utility>

#include "base/errors.h"
#include "comm/shm/collectives.h"
#include "comm/shm/shm_p2p.h"

namespace headrace::shm {
namespace {

class SharedMemory final : public Engine {
 public:
  SharedMemory(std::unique_ptr<Segment> segment, Members members)
      : company_(std::move(segment), std::move(members)) {}

  [[nodiscard]] Traits traits() const noexcept override {
    return {.name = "shared memory", .takes_pieces = true};
  }
  [[nodiscard]] bool reduces(DType, Reduction) const noexcept override { return true; }

  void run(Call& call) override {
    company_.check_verdict();
    if (call.operation == Operation::send) return mail_.send(call);
    if (call.operation == Operation::receive) return mail_.receive(call);
    collectives_.run(call);
  }

  void check() override { company_.check_all(); }

  void abort(const std::exception_ptr& cause) noexcept override {
    attempt(
        [&] { company_.give_verdict(cause); });  // without one, the others run into their timeout
  }

 private:
  Company company_;
  Collectives collectives_{company_};
  Mail mail_{company_};
};

}  // namespace

std::unique_ptr<Engine> make_engine(std::unique_ptr<Segment> segment, Members members) {
  return std::make_unique<SharedMemory>(std::move(segment), std::move(members));
}

}  // namespace headrace::shm
