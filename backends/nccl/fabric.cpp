#include <memory>
#include <string>

#include "base/errors.h"
#include "comm/channel/engine_registry.h"
#include "comm/common/async_destroy.h"
#include "nccl/calls.h"
#include "nccl/communicator.h"
#include "nccl/library.h"
#include "nccl/on_device.h"

namespace headrace {
namespace nccl {
namespace {

// Releases a communicator once its engine and every graph that has captured a call are gone, since
// the library cannot free it before them. An abort does not wait for that: it frees their kernels.
class Tenure {
 public:
  explicit Tenure(Device device) : communicator_(std::make_shared<Communicator>(device)) {}
  Tenure(const Tenure&) = delete;
  Tenure& operator=(const Tenure&) = delete;
  ~Tenure() {
    if (!aborted_) release();
  }

  [[nodiscard]] Communicator& communicator() const noexcept { return *communicator_; }

  void abort(const std::exception_ptr& cause) noexcept {
    aborted_ = true;
    communicator_->interrupt(cause);
    release();
  }

 private:
  void release() const noexcept {
    release_in_background([communicator = communicator_] { communicator->release(); });
  }

  std::shared_ptr<Communicator> communicator_;
  bool aborted_ = false;
};

class NcclEngine final : public Engine {
 public:
  NcclEngine(Device device, const UniqueId& id, int rank, int size, Caller& caller)
      : name_(flavor_of(device).name), tenure_(std::make_shared<Tenure>(device)) {
    try {
      tenure_->communicator().join(id, rank, size, caller);
      drain_releases_at_exit();
    } catch (...) {
      abort(std::current_exception());
      attempt(drain_releases_at_exit);  // the first failure says more
      throw;
    }
  }

  [[nodiscard]] Traits traits() const noexcept override { return {.name = name_}; }
  [[nodiscard]] bool reduces(DType dtype, Reduction reduction) const noexcept override {
    return arithmetic_of(dtype, reduction).has_value();
  }

  void run(Call& call) override { tenure_->communicator().run(call, tenure_); }
  void check() override { tenure_->communicator().check(); }
  void abort(const std::exception_ptr& cause) noexcept override { tenure_->abort(cause); }

 private:
  const char* name_;
  std::shared_ptr<Tenure> tenure_;
};

class NcclFabric final : public Fabric {
 public:
  std::string ticket(Device device) override {
    UniqueId id;
    on_device(device, [&] { library(device).GetUniqueId(&id); });
    return {id.bytes.data(), id.bytes.size()};
  }

  std::unique_ptr<Engine> open(Device device, const std::string& ticket, int rank, int size,
                               Caller& caller) override {
    UniqueId id;
    if (ticket.size() != id.bytes.size()) fail(Kind::invalid, "this ticket is not one of NCCL's");
    ticket.copy(id.bytes.data(), id.bytes.size());
    return std::make_unique<NcclEngine>(device, id, rank, size, caller);
  }
};

}  // namespace
}  // namespace nccl

std::shared_ptr<Fabric> nccl_fabric() { return std::make_shared<nccl::NcclFabric>(); }

}  // namespace headrace
