#include "checkpoint/restore/cast.h"

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "base/errors.h"
#include "base/process.h"
#include "headrace/transfer.h"
#include "memory/pool.h"
#include "simd/kernels.h"

namespace headrace {
namespace {

// One thread converts a slab, and one call of `read` fills a batch of them.
constexpr std::size_t cast_slab_bytes = 2 << 20;
constexpr std::size_t cast_batch_bytes = 32 << 20;
constexpr std::size_t cast_alignment = 64;
constexpr unsigned most_cast_threads = 8;

class Caster {
 public:
  using Read = std::function<void(std::span<const Checkpoint::Target>)>;

  explicit Caster(const Read& read) : read_(read) {
    while (streams_.size() < std::min(usable_cores(), most_cast_threads))
      streams_.emplace_back(Device(), 0, "checkpoint cast");
  }

  // Adds a box of a stored tensor to the batch, in halves for as long as it exceeds a slab.
  void add(std::size_t id, DType stored, const Tensor& box, Portion portion) {
    const std::size_t bytes =
        box.bytes() / size_of(box.dtype) * std::max(size_of(box.dtype), size_of(stored));
    if (bytes > cast_slab_bytes) {
      std::size_t axis = 0;
      while (box.shape[axis] == 1) ++axis;
      const std::int64_t half = box.shape[axis] / 2;
      add(id, stored, box.slice(axis, 0, half), portion);
      portion.origin[axis] += half;
      return add(id, stored, box.slice(axis, half, box.shape[axis]), std::move(portion));
    }
    if (used_ + bytes > cast_batch_bytes) flush();
    slabs_.push_back(
        {id, Tensor::over(stored_->data() + used_, stored, box.shape), "", std::move(portion)});
    boxes_.push_back(box);
    used_ += round_up(bytes, cast_alignment);
  }

  void flush() {
    read_(slabs_);
    std::vector<Task> tasks;
    const auto failure = attempt([&] {
      for (std::size_t i = 0; i < slabs_.size(); ++i)
        convert(slabs_[i].tensor, boxes_[i], streams_[i % streams_.size()], tasks);
    });
    for (const Task& task : tasks) task.settle();
    for (const Task& task : tasks) task.wait();
    if (failure) std::rethrow_exception(failure);
    slabs_.clear();
    boxes_.clear();
    used_ = 0;
  }

 private:
  // A box that is strided or on a device is converted in a second buffer, and copied from there.
  void convert(const Tensor& slab, const Tensor& box, const Stream& stream,
               std::vector<Task>& tasks) {
    const auto* const from = static_cast<const std::byte*>(slab.data);
    Tensor to = box;
    if (!box.device.is_host() || !box.is_row_major()) {
      if (!converted_) converted_ = pool_->acquire(cast_batch_bytes);
      to = Tensor::over(converted_->data() + (from - stored_->data()), box.dtype, box.shape);
    }
    Op op{.run = [from, stored = slab.dtype, to] {
      simd::kernels().cast(static_cast<std::byte*>(to.data), to.dtype, from, stored,
                           to.bytes() / size_of(to.dtype));
    }};
    op.writes = {to.range()};
    tasks.push_back(submit(stream, std::move(op)));
    if (to.data != box.data) tasks.push_back(copy(box, to));
  }

  const Read& read_;
  std::vector<Stream> streams_;
  std::shared_ptr<Pool> pool_ = std::make_shared<Pool>(2 * Pool::charge(cast_batch_bytes));
  Block stored_ = pool_->acquire(cast_batch_bytes);
  Block converted_;
  std::size_t used_ = 0;
  std::vector<Checkpoint::Target> slabs_;
  std::vector<Tensor> boxes_;  // Each slab goes into the box at the same index.
};

}  // namespace

bool can_cast(DType from, DType to) noexcept {
  using enum DType;
  constexpr std::array floats{f64, f32, f16, bf16, f8_e4m3, f8_e5m2, f8_e4m3fnuz, f8_e5m2fnuz};
  return std::ranges::count(floats, from) > 0 && std::ranges::count(floats, to) > 0;
}

void read_and_cast(std::span<const CastTarget> targets,
                   const std::function<void(std::span<const Checkpoint::Target>)>& read) {
  if (targets.empty()) return;
  Caster caster(read);
  for (const auto& [target, stored] : targets) {
    const Dims& shape = target->tensor.shape;
    caster.add(target->id, stored, target->tensor,
               target->portion.value_or(Portion{shape, Dims(shape.size())}));
  }
  caster.flush();
}

}  // namespace headrace
