#include "comm/table/table_engine.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "comm/table/reductions.h"
#include "comm/table/scale_buffers.h"

namespace headrace {
namespace {

// A sum is scaled in parts of this size, which bounds the device memory of the scale buffers.
constexpr std::size_t scaled_at_once_bytes = 16 << 20;
constexpr int every_rank = -1;

class TableEngine final : public Engine {
 public:
  explicit TableEngine(std::shared_ptr<TableCommunicator> communicator)
      : communicator_(std::move(communicator)), table_(communicator_->table) {}

  [[nodiscard]] Traits traits() const noexcept override {
    return {.name = table_.name, .can_be_captured = false};
  }
  [[nodiscard]] bool reduces(DType dtype, Reduction reduction) const noexcept override {
    return reduction_spec_for(table_, dtype, reduction, communicator_->size).has_value();
  }
  void check() override { communicator_->check(); }
  void abort(const std::exception_ptr& cause) noexcept override { communicator_->abort(cause); }

  void run(Call& call) override {
    switch (call.operation) {
      case Operation::all_reduce:
        return reduce(call, every_rank);
      case Operation::reduce:
        return reduce(call, call.peer);
      case Operation::reduce_scatter:
        return reduce_scatter(call);
      case Operation::broadcast:
        return broadcast(call);
      case Operation::all_gather:
        return all_gather(call);
      case Operation::all_to_all:
      case Operation::gather:
      case Operation::scatter:
        return exchange_shares(call);
      case Operation::send:
        return exchange(call.stream, {{call.in.data(), call.in.bytes, call.peer, 1}});
      case Operation::receive:
        return exchange(call.stream, {{call.out.data(), call.out.bytes, call.peer, 0}});
      case Operation::barrier:
        fail(Kind::invalid, table_.name, " has no barrier");
    }
  }

 private:
  [[nodiscard]] ReductionSpec spec_of(const Call& call) const {
    return reduction_spec_for(table_, call.dtype, call.reduction, communicator_->size).value();
  }

  void reduce_to(int root, hr_stream stream, hr_reduction reduction) const {
    if (root == every_rank) return communicator_->call(table_.all_reduce, stream, &reduction);
    if (root != communicator_->rank) reduction.dst = nullptr;
    communicator_->call(table_.reduce, stream, &reduction, root);
  }

  void reduce(const Call& call, int root) {
    const ReductionSpec spec = spec_of(call);
    reduce_to(root, call.stream,
              {call.out.data(), call.in.data(), call.in.bytes / spec.width, spec.element, spec.op});
    if (spec.then_scales) scale(root, call.stream, spec, call.out.data(), call.in.bytes);
  }

  void reduce_scatter(const Call& call) {
    const ReductionSpec spec = spec_of(call);
    const std::size_t bytes = call.out.bytes;
    hr_reduction parts{call.out.data(), call.in.data(), bytes / spec.width, spec.element, spec.op};
    if (table_.reduce_scatter != nullptr)
      communicator_->call(table_.reduce_scatter, call.stream, &parts);
    for (int root = 0; root < communicator_->size; ++root) {
      parts.src = call.in.data() + (static_cast<std::size_t>(root) * bytes);
      if (table_.reduce_scatter == nullptr) reduce_to(root, call.stream, parts);
      if (spec.then_scales) scale(root, call.stream, spec, call.out.data(), bytes);
    }
  }

  // Divides the root's sum by the number of ranks, through a product reduction. One rank
  // contributes the sum, the next the reciprocal, and all others ones. The result is therefore
  // rounded only once, in whatever order the library multiplies.
  void scale(int root, hr_stream stream, const ReductionSpec& spec, std::byte* sum,
             std::size_t bytes) {
    const int holder = std::max(root, 0);
    const int divisor =
        communicator_->rank == (holder + 1) % communicator_->size ? communicator_->size : 1;
    const bool gets_result = root == every_rank || root == communicator_->rank;
    for (std::size_t done = 0; done < bytes; done += scaled_at_once_bytes) {
      const std::size_t now = std::min(bytes - done, scaled_at_once_bytes);
      std::byte* part = gets_result ? sum + done : nullptr;
      const void* operand =
          communicator_->rank == holder
              ? part
              : scale_buffers_.reciprocal(*communicator_, stream, spec.element, divisor, now);
      reduce_to(root, stream, {part, operand, now / spec.width, spec.element, HR_PRODUCT});
    }
  }

  void broadcast(const Call& call) const {
    const bool is_root = call.peer == communicator_->rank;
    const Side& side = is_root ? call.in : call.out;
    if (table_.broadcast != nullptr) {
      return communicator_->call(table_.broadcast, call.stream, side.data(), side.bytes, call.peer);
    }
    std::vector<hr_message> messages;
    for (int peer = 0; peer < communicator_->size; ++peer) {
      if (is_root != (peer == call.peer)) {
        messages.push_back({side.data(), side.bytes, peer, is_root ? 1 : 0});
      }
    }
    exchange(call.stream, std::move(messages));
  }

  void all_gather(const Call& call) const {
    const std::size_t bytes = call.in.bytes;
    if (table_.all_gather != nullptr) {
      return communicator_->call(table_.all_gather, call.stream, call.out.data(), call.in.data(),
                                 bytes);
    }
    std::vector<hr_message> messages;
    for (int peer = 0; peer < communicator_->size; ++peer) {
      messages.push_back({call.in.data(), bytes, peer, 1});
      messages.push_back(
          {call.out.data() + (static_cast<std::size_t>(peer) * bytes), bytes, peer, 0});
    }
    exchange(call.stream, std::move(messages));
  }

  void exchange_shares(const Call& call) const {
    std::vector<hr_message> messages;
    for (const Side* side : {&call.in, &call.out}) {
      std::byte* next = side->data();
      for (int peer = 0; const std::size_t bytes : side->shares) {
        if (bytes > 0) messages.push_back({next, bytes, peer, side == &call.in ? 1 : 0});
        next += bytes;
        ++peer;
      }
    }
    exchange(call.stream, std::move(messages));
  }

  // Runs sends and receives together. A send of this rank to itself must be listed before the
  // matching receive, and the two become a local copy.
  void exchange(hr_stream stream, std::vector<hr_message> messages) const {
    const auto own = std::ranges::stable_partition(
        messages, [this](const hr_message& each) { return each.peer != communicator_->rank; });
    if (own.size() == 2 && own[0].data != own[1].data) {
      const Device device = communicator_->device;
      // The sizes differ if the ranks' calls do not match, which may be reported only after this
      // point.
      const std::size_t bytes = std::min(own[0].bytes, own[1].bytes);
      device.check(device.backend().copy(device.index(), stream, HR_WITHIN_DEVICE, own[1].data,
                                         own[0].data, bytes));
    }
    const std::size_t count = messages.size() - own.size();
    if (count > 0) communicator_->call(table_.exchange, stream, messages.data(), count);
  }

  std::shared_ptr<TableCommunicator> communicator_;
  const hr_collectives& table_;
  ScaleBuffers scale_buffers_;
};

}  // namespace

std::unique_ptr<Engine> table_engine(std::shared_ptr<TableCommunicator> communicator) {
  return std::make_unique<TableEngine>(std::move(communicator));
}

}  // namespace headrace
