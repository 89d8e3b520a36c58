#include "graph/kernel_plan.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <utility>

namespace headrace::graph {
namespace {

// Users are promised 1.5 times the peak of one stream. The rest is left for the allocator's
// rounding and for the libraries' workspaces.
constexpr double greatest_peak_ratio = 1.3;
// An allocator's rounding is coarser than this, so a plan may always take this much more.
constexpr std::size_t negligible_bytes = 1 << 20;

// Returns the stride of the rows of a part that has gaps, or zero.
std::int64_t row_stride_of(const BufferPart& part) {
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t axis = 0; axis < part.shape.size(); ++axis) {
    if (part.shape[axis] > 1) axes.emplace_back(part.strides[axis], part.shape[axis]);
  }
  std::ranges::sort(axes);
  std::int64_t extent = part.element;
  for (const auto& [stride, size] : axes) {
    if (stride > extent) return stride;
    extent += stride * (size - 1);
  }
  return 0;
}

// Gives each part of a buffer a range, such that the ranges of parts that overlap do so too. The
// pieces of a concatenation often interleave, so a buffer whose writers leave gaps is seen as rows,
// and its ranges are those of columns.
class AddressSpace {
 public:
  AddressSpace(const std::vector<KernelSpec>& kernels, const std::vector<BufferSpec>& buffers)
      : row_strides_(buffers.size()) {
    for (const BufferSpec& buffer : buffers) starts_.push_back(starts_.back() + buffer.bytes + 1);
    for (const KernelSpec& kernel : kernels) {
      for (const BufferPart& part : kernel.writes) {
        if (row_strides_.at(part.buffer) == 0) row_strides_[part.buffer] = row_stride_of(part);
      }
    }
  }

  [[nodiscard]] Range range_of(const BufferPart& part) const {
    const Range whole{starts_.at(part.buffer), starts_.at(part.buffer + 1)};
    const std::int64_t row = row_strides_[part.buffer];
    if (part.element == 0 || part.offset < 0) return whole;
    const std::int64_t begin = row == 0 ? part.offset : part.offset % row;
    std::int64_t end = begin + part.element;
    for (std::size_t axis = 0; axis < part.shape.size(); ++axis) {
      if (part.shape[axis] == 0) return {whole.begin, whole.begin};
      if (row == 0 || part.strides[axis] % row != 0) {
        end += part.strides[axis] * (part.shape[axis] - 1);
      }
    }
    if ((row != 0 && end > row) || std::cmp_greater(end, whole.end - whole.begin)) return whole;
    return {whole.begin + static_cast<std::size_t>(begin),
            whole.begin + static_cast<std::size_t>(end)};
  }

  [[nodiscard]] Range unused() const { return {starts_.back(), starts_.back() + 1}; }

 private:
  std::vector<std::uintptr_t> starts_{1};
  std::vector<std::int64_t> row_strides_;
};

class KernelPlanner {
 public:
  KernelPlanner(const std::vector<KernelSpec>& kernels, const std::vector<BufferSpec>& buffers,
                bool has_pool_per_stream)
      : kernels_(kernels),
        buffers_(buffers),
        has_pool_per_stream_(has_pool_per_stream),
        users_(buffers.size()),
        is_made_(buffers.size()) {
    const AddressSpace space(kernels, buffers);
    for (OpIndex i = 0; i < kernels.size(); ++i) {
      Footprint& footprint = footprints_.emplace_back();
      const auto add = [&](const BufferPart& part, std::vector<Range>& to) {
        to.push_back(space.range_of(part));
        users_[part.buffer].push_back(i);
      };
      for (const BufferPart& part : kernels[i].reads) add(part, footprint.reads);
      for (const BufferPart& part : kernels[i].writes) add(part, footprint.writes);
      for (const BufferIndex buffer : kernels[i].makes) {
        add({buffer}, footprint.writes);
        is_made_[buffer] = true;
      }
      if (kernels[i].is_ordered) footprint.writes.push_back(space.unused());
    }
    needs_ = dependencies_among(footprints_);
  }

  // Assigns the streams, and the steps that allocate.
  [[nodiscard]] KernelPlan spread(std::size_t streams) const {
    std::vector<NodeSpec> nodes;
    for (const auto& follows : needs_) nodes.push_back({follows});
    KernelPlan plan{footprints_, needs_, StreamAssignment::of(nodes, streams), {}, {}};
    plan.frees.resize(kernels_.size());
    plan.allocates.resize(kernels_.size());
    const HappensBefore order(plan.assignment);
    for (BufferIndex buffer = 0; buffer < buffers_.size(); ++buffer) {
      const std::vector<OpIndex>& users = users_[buffer];
      if (buffers_[buffer].is_given || users.empty()) continue;
      const OpIndex maker = is_made_[buffer] ? users.front() : last_before_all(users, order);
      if (!is_made_[buffer]) plan.allocates[maker].push_back(buffer);
      for (const OpIndex user : users) {
        if (user != maker) plan.needs[user].push_back(maker);
      }
    }
    for (auto& follows : plan.needs) sort_unique(follows);
    return plan;
  }

  // Places the waits and the frees. A step that would grow a pool which has more than `slack` bytes
  // of dead buffers first waits for the users of the oldest ones.
  [[nodiscard]] KernelPlan with_frees(KernelPlan plan, std::size_t slack) const {
    std::vector<std::vector<BufferIndex>> dying(kernels_.size());
    for (BufferIndex buffer = 0; buffer < buffers_.size(); ++buffer) {
      const BufferSpec& spec = buffers_[buffer];
      if (users_[buffer].empty()) continue;
      if (spec.is_given) plan.peak_bytes += spec.bytes;
      if (!spec.is_given && !spec.is_kept) dying[users_[buffer].back()].push_back(buffer);
    }
    std::vector<Pool> pools(plan.assignment.streams.size());
    std::vector<Pool*> owners(buffers_.size());
    HappensBefore order;
    for (StreamAssignment::Step& step : plan.assignment.steps) step.is_awaited = false;
    for (OpIndex i = 0; i < kernels_.size(); ++i) {
      StreamAssignment::Step& step = plan.assignment.steps[i];
      Pool& pool = pools[has_pool_per_stream_ ? step.stream : 0];
      for (const auto& made : {kernels_[i].makes, plan.allocates[i]}) {
        for (const BufferIndex buffer : made) {
          owners[buffer] = &pool;
          pool.used += buffers_[buffer].bytes;
        }
      }
      step.waits = order.add(step.stream, with_waits_for_reuse(plan.needs[i], pool, slack));
      for (const OpIndex awaited : step.waits) plan.assignment.steps[awaited].is_awaited = true;
      std::erase_if(pool.dead, [&](BufferIndex buffer) {
        if (!std::ranges::all_of(users_[buffer], [&](OpIndex u) { return order.holds(u, i); })) {
          return false;
        }
        plan.frees[i].push_back(buffer);
        pool.used -= buffers_[buffer].bytes;
        pool.dead_bytes -= buffers_[buffer].bytes;
        return true;
      });
      pool.peak = std::max(pool.peak, pool.used);
      for (const BufferIndex buffer : dying[i]) {
        owners[buffer]->dead.push_back(buffer);
        owners[buffer]->dead_bytes += buffers_[buffer].bytes;
      }
    }
    for (const Pool& pool : pools) plan.peak_bytes += pool.peak;
    return plan;
  }

 private:
  struct Pool {
    std::size_t used = 0;
    std::size_t peak = 0;
    // These have no later user, but one that may still be running on another stream.
    std::deque<BufferIndex> dead;
    std::size_t dead_bytes = 0;
  };

  // Returns the last step that ends before all of the users, or is one of them. If there is none,
  // it returns the first user, which the others then have to follow.
  static OpIndex last_before_all(const std::vector<OpIndex>& users, const HappensBefore& order) {
    for (OpIndex i = users.front() + 1; i-- > 0;) {
      if (std::ranges::all_of(users, [&](OpIndex user) { return order.holds(i, user); })) return i;
    }
    return users.front();
  }

  [[nodiscard]] std::vector<OpIndex> with_waits_for_reuse(std::vector<OpIndex> follows,
                                                          const Pool& pool,
                                                          std::size_t slack) const {
    std::size_t freed = 0;
    for (const BufferIndex buffer : pool.dead) {
      if (pool.used - freed <= pool.peak || pool.dead_bytes - freed <= slack) break;
      follows.insert(follows.end(), users_[buffer].begin(), users_[buffer].end());
      freed += buffers_[buffer].bytes;
    }
    sort_unique(follows);
    return follows;
  }

  const std::vector<KernelSpec>& kernels_;
  const std::vector<BufferSpec>& buffers_;
  bool has_pool_per_stream_;
  // The kernels that use each buffer, in order.
  std::vector<std::vector<OpIndex>> users_;
  std::vector<bool> is_made_;
  std::vector<Footprint> footprints_;
  Dependencies needs_;
};

}  // namespace

KernelPlan KernelPlan::of(const std::vector<KernelSpec>& kernels,
                          const std::vector<BufferSpec>& buffers, std::size_t streams,
                          bool has_pool_per_stream) {
  const KernelPlanner planner(kernels, buffers, has_pool_per_stream);
  KernelPlan serial = planner.with_frees(planner.spread(1), 0);
  const std::size_t peak = serial.peak_bytes;
  const std::size_t allowed =
      std::max(static_cast<std::size_t>(greatest_peak_ratio * static_cast<double>(peak)),
               peak + negligible_bytes);
  for (; streams > 1; streams /= 2) {
    const KernelPlan spread = planner.spread(streams);
    for (const std::size_t slack :
         {std::numeric_limits<std::size_t>::max(), peak / 8, peak / 32, std::size_t{0}}) {
      KernelPlan plan = planner.with_frees(spread, slack);
      if (plan.peak_bytes <= allowed) return plan;
    }
  }
  return serial;
}

}  // namespace headrace::graph
