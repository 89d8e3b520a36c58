// This file implements Engine and EngineFactory on NCCL and RCCL.
#include <memory>
#include <string>

#include "base/errors.h"
#include "comm/channel/engine_registry.h"
#include "comm/common/async_destroy.h"
#include "comm/table/reductions.h"
#include "nccl/calls.h"
#include "nccl/communicator.h"
#include "nccl/library.h"
#include "nccl/on_device.h"

namespace headrace {
namespace nccl {
namespace {

// Releases a communicator once its engine and every graph that captured one of its calls are gone,
// because NCCL cannot free it earlier. An abort releases it at once, which ends the graphs' waiting
// kernels.
class CommunicatorOwner {
 public:
  explicit CommunicatorOwner(Device device)
      : communicator_(std::make_shared<Communicator>(device)) {}
  CommunicatorOwner(const CommunicatorOwner&) = delete;
  CommunicatorOwner& operator=(const CommunicatorOwner&) = delete;
  ~CommunicatorOwner() {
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
    destroy_in_background([communicator = communicator_] { communicator->release(); });
  }

  std::shared_ptr<Communicator> communicator_;
  bool aborted_ = false;
};

class NcclEngine final : public Engine {
 public:
  NcclEngine(Device device, const UniqueId& id, int rank, int size, CallContext& context)
      : name_(flavor_of(device).name), owner_(std::make_shared<CommunicatorOwner>(device)) {
    try {
      owner_->communicator().join(id, rank, size, context);
      drain_destructions_at_exit();
    } catch (...) {
      abort(std::current_exception());
      attempt(drain_destructions_at_exit);  // A failure here must not hide the first one.
      throw;
    }
  }

  [[nodiscard]] Traits traits() const noexcept override { return {.name = name_}; }
  [[nodiscard]] bool reduces(DType dtype, Reduction reduction) const noexcept override {
    return direct_reduction_spec(dtype, reduction).has_value();
  }

  void run(Call& call) override { owner_->communicator().run(call, owner_); }
  void check() override { owner_->communicator().check(); }
  void abort(const std::exception_ptr& cause) noexcept override { owner_->abort(cause); }

 private:
  const char* name_;
  std::shared_ptr<CommunicatorOwner> owner_;
};

class NcclEngineFactory final : public EngineFactory {
 public:
  std::string unique_id(Device device) override {
    UniqueId id;
    on_device(device, [&] { library(device).GetUniqueId(&id); });
    return {id.bytes.data(), id.bytes.size()};
  }

  std::unique_ptr<Engine> open(Device device, const std::string& unique_id, int rank, int size,
                               CallContext& context) override {
    UniqueId id;
    if (unique_id.size() != id.bytes.size())
      fail(Kind::invalid, "NCCL needs a unique id of ", id.bytes.size(), " bytes, not ",
           unique_id.size());
    unique_id.copy(id.bytes.data(), id.bytes.size());
    return std::make_unique<NcclEngine>(device, id, rank, size, context);
  }
};

}  // namespace
}  // namespace nccl

std::shared_ptr<EngineFactory> nccl_engine_factory() {
  return std::make_shared<nccl::NcclEngineFactory>();
}

}  // namespace headrace
