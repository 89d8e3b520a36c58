#include "headrace/program.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "graph/graph.h"
#include "graph/runner.h"
#include "runtime/operation_scope.h"
#include "transfer/batched_copy.h"
#include "transfer/copy_request.h"

namespace headrace {
namespace {

constexpr std::size_t device_streams = 8;
// Streams are limited because each is a thread or a driver queue, and each operation keeps a vector
// clock with an entry for every stream.
constexpr std::size_t max_streams = 256;

void check_tensors(const Declaration& declared, Device device) {
  for (const auto* tensors : {&declared.reads, &declared.writes}) {
    for (const Tensor& tensor : *tensors) {
      tensor.validate();
      if (tensor.device == device || tensor.device.is_host()) continue;
      fail(Kind::invalid, "'", declared.name, "' has a tensor on ", tensor.device.name(),
           ", but its program is on ", device.name(),
           "; an operation may declare only tensors on that device or on the host");
    }
  }
}

}  // namespace

std::size_t graph::default_streams(Device device) {
  return device.is_host() ? std::clamp<std::size_t>(usable_cores(), 2, max_streams)
                          : device_streams;
}

struct Program::State {
  Device device;
  std::size_t streams;
  std::vector<graph::Operation> operations{};
  // The runner is made when it is first needed, and dropped when an operation is added.
  std::shared_ptr<graph::Runner> runner{};
  graph::UnobservedTasks runs{};

  const std::shared_ptr<graph::Runner>& planned() {
    if (!runner || runner->owner_process.inherited()) {
      runner = graph::Runner::of({device, operations, streams}, streams);
    }
    return runner;
  }

  OpIndex add(Work work, Declaration declared) {
    if (declared.name.empty()) declared.name = text("operation ", operations.size());
    if (!work) fail(Kind::invalid, "'", declared.name, "' has no work; pass a function");
    check_tensors(declared, device);
    if (declared.stream && declared.stream->device() != device) {
      fail(Kind::invalid, "'", declared.name, "' cannot run on a stream of ",
           declared.stream->device().name(), " in a program on ", device.name(),
           "; name a stream of the program's device, or none");
    }
    for (const OpIndex earlier : declared.after) {
      if (earlier < operations.size()) continue;
      fail(Kind::invalid, "'", declared.name, "' is declared to follow operation ", earlier,
           ", but the program has only ", operations.size(), " so far; name an earlier operation");
    }
    operations.emplace_back(std::move(work), std::move(declared));
    runner = nullptr;
    return operations.size() - 1;
  }

  OpIndex add(CopyRequest move, Declaration declared) {
    if (declared.name.empty()) declared.name = move.name;
    declared.reads.insert(declared.reads.end(), move.src.begin(), move.src.end());
    declared.writes.insert(declared.writes.end(), move.dst.begin(), move.dst.end());
    return add(work_of(std::move(move)), std::move(declared));
  }

  static Work work_of(CopyRequest move) {
    if (move.dst.empty()) return [](const Stream&) {};
    const Device on = move.device();
    if (move.direction() == HR_WITHIN_DEVICE) {
      return [on, batch = batch_op(on, HR_WITHIN_DEVICE, move.lowered())](const Stream& stream) {
        if (batch.enqueue) batch.enqueue(stream.device() == on ? stream.handle() : nullptr);
      };
    }
    // The copy is lowered anew at each run, because the host memory may be pinned or unpinned by
    // then.
    const auto dst = std::make_shared<std::vector<Tensor>>(move.dst.begin(), move.dst.end());
    const auto src = std::make_shared<std::vector<Tensor>>(move.src.begin(), move.src.end());
    move.dst = *dst;
    move.src = *src;
    return [move = std::move(move), dst, src](const Stream& stream) {
      std::ignore = move.start({stream});
    };
  }
};

Program::Program(Device device, std::size_t streams)
    : state_(new State{device, streams == 0 ? graph::default_streams(device) : streams}) {
  if (streams > max_streams) {
    fail(Kind::invalid, "a program has at most ", max_streams, " streams, not ", streams);
  }
}

Program::Program(Program&&) noexcept = default;
Program& Program::operator=(Program&&) noexcept = default;
Program::~Program() = default;

OpIndex Program::add(Work work, Declaration declaration) {
  return state_->add(std::move(work), std::move(declaration));
}

OpIndex Program::copy(std::span<const Tensor> dst, std::span<const Tensor> src, Declaration more) {
  return state_->add(CopyRequest::copy(dst, src), std::move(more));
}

OpIndex Program::concat(std::span<const Tensor> pieces, int axis, const Tensor& out,
                        Declaration more) {
  return state_->add(CopyRequest::concat(pieces, axis, out), std::move(more));
}

OpIndex Program::split(const Tensor& whole, std::span<const Tensor> outs, int axis,
                       Declaration more) {
  return state_->add(CopyRequest::split(whole, outs, axis), std::move(more));
}

Task Program::run(const RunOptions& options) {
  // The pointer is copied, since an operation may add to this program and so replace the runner.
  const auto runner = state_->planned();
  return state_->runs.track([&] { return runner->run(options); });
}

Graph Program::capture(const RunOptions& options, std::shared_ptr<Recorder> recorder) {
  return Graph(std::make_shared<Graph::State>(state_->planned(), options, std::move(recorder)));
}

std::string Program::graphviz() { return graph::graphviz_of(state_->planned()->schedule); }

void note_use(Resource resource, std::string_view what, std::string_view remedy) {
  if (OperationScope* scope = OperationScope::current()) scope->use(resource, what, remedy);
}

}  // namespace headrace
