#include "graph/graph.h"

#include <cstdint>
#include <set>
#include <tuple>
#include <utility>

#include "base/errors.h"
#include "graph/device_runner.h"
#include "headrace/memory.h"
#include "runtime/stream_capture.h"
#include "transfer/copy_queues.h"

namespace headrace {
namespace {

using graph::DeviceRunner;

// Captures and launches a graph through the back end's own table.
class TableRecorder final : public Recorder {
 public:
  explicit TableRecorder(Device device) : device_(device) {}
  ~TableRecorder() override {
    if (graph_ == nullptr || owner_process_.inherited()) return;
    // A failure here means that the device is lost, which the next call on the device reports.
    std::ignore = device_.backend().graph_destroy(device_.index(), graph_);
  }

  void record(const Stream& stream, const std::function<void()>& issue) override {
    const hr_backend& table = device_.backend();
    device_.check(table.capture_begin(device_.index(), stream.handle()));
    const auto failure = attempt(issue);
    const hr_status status = table.capture_end(device_.index(), stream.handle(), &graph_);
    if (status != HR_OK) graph_ = nullptr;
    if (failure) std::rethrow_exception(failure);
    device_.check(status);
  }

  void launch(const Stream& stream) override {
    device_.check(device_.backend().graph_launch(device_.index(), graph_, stream.handle()));
  }

 private:
  OwnerProcess owner_process_;
  Device device_;
  hr_graph graph_ = nullptr;
};

// A copy of every tensor that a program writes. It is kept on the host, since the device may be
// full.
class Backup {
 public:
  Backup(const graph::Schedule& schedule, const Order& order) {
    std::set<std::pair<std::uintptr_t, std::uintptr_t>> seen;
    for (const graph::Operation& operation : schedule.operations) {
      for (const Tensor& tensor : operation.declaration.writes) {
        const auto [begin, end] = tensor.range();
        if (begin == end || !seen.emplace(begin, end).second) continue;
        // The address range is copied as plain bytes, since a view may repeat its elements.
        const Dims bytes{static_cast<std::int64_t>(end - begin)};
        const auto& [live, kept] = pairs_.emplace_back(
            Tensor::over(reinterpret_cast<void*>(begin), DType::u8, bytes, tensor.device),
            empty(DType::u8, bytes));
        copy(kept, live, order).wait();
      }
    }
  }

  void restore() const {
    for (const auto& [live, kept] : pairs_) copy(live, kept).wait();
  }

 private:
  std::vector<std::pair<Tensor, Tensor>> pairs_;
};

// Runs the program once before its capture, and then restores what it wrote. The first run loads
// kernels, allocates library workspaces and connects ranks, none of which a capture allows.
void warm_up(DeviceRunner& runner, RunOptions options, Recorder& recorder) {
  Order order{.follows = options.follows};
  const auto& named = runner.schedule.named_streams;
  order.follows.insert(order.follows.end(), named.begin(), named.end());
  for (const Task& mark : marks_on(order.follows)) mark.wait();
  const Backup backup(runner.schedule, order);
  options.blocking = true;
  const auto failure = attempt([&] { recorder.rehearse([&] { runner.run(options); }); });
  for (const Task& mark : marks_on(order.follows)) mark.settle();
  backup.restore();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

Graph::State::State(std::shared_ptr<graph::Runner> of, const RunOptions& options,
                    std::shared_ptr<Recorder> given)
    : runner(std::move(of)) {
  const Device device = runner->schedule.device;
  const OperationScope* scope = OperationScope::current();
  if ((scope != nullptr && scope->is_captured) || capturing_stream(device, {}, options.follows)) {
    fail(Kind::invalid, "a capture cannot begin inside another; call Program::run there instead");
  }
  refuse_inside_operation("capture");
  if (device.backend().is_capturing == nullptr || runner->schedule.operations.empty()) return;

  recorder = given ? std::move(given) : std::make_shared<TableRecorder>(device);
  auto& on_device = dynamic_cast<DeviceRunner&>(*runner);
  warm_up(on_device, options, *recorder);
  const Stream& origin = on_device.own_stream();
  recorder->record(origin, [&] { on_device.issue_captured(origin, &replay_hooks); });
}

Task Graph::replay(const RunOptions& options) const {
  return state_->replays.track([&] {
    if (!state_->recorder) return state_->runner->run(options);
    RunOptions holding = options;
    holding.holds = std::make_shared<std::pair<decltype(options.holds), std::shared_ptr<Recorder>>>(
        options.holds, state_->recorder);
    return dynamic_cast<DeviceRunner&>(*state_->runner)
        .run_as(holding, state_->replay_hooks,
                [&](const Stream& stream) { state_->recorder->launch(stream); });
  });
}

}  // namespace headrace
