// Runs reshard plans as a sequence of rounds, each of which moves a bounded number of bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "shard/reshard_plan.h"
#include "shard/subgroup_cache.h"
#include "shard/transport.h"

namespace headrace::shard {

// Runs the plans of one request. Small tensors share a round, and a large tensor takes several.
// Every rank computes the same round boundaries, so they need not communicate them.
class ReshardExecutor {
 public:
  ReshardExecutor(Transport& transport, SubgroupCache& subgroups, Scratch& sums,
                  std::size_t round_bytes, std::size_t tensors);

  void add(const ReshardPlan& plan, Tensor dst, Tensor src);
  // Issues the transfers that are pending, and ends the round.
  void flush();

 private:
  struct PeerView {
    // This is a rank in the group, not in the job.
    std::size_t peer;
    Tensor bytes;
  };

  void run_collective(const SingleCollective& collective, const Tensor& dst, const Tensor& src,
                      int root);
  void reduce(const ReshardPlan& plan, const ReductionChunk& reduction_chunk, const Tensor& dst,
              const Tensor& src);
  void send_recv(const SendRecvPlan& send_recv, const Tensor& dst, const Tensor& src);
  void make_room(std::size_t bytes);
  void issue_transfers();
  [[nodiscard]] std::int64_t rounds_for(std::size_t bytes) const noexcept;

  Transport& transport_;
  SubgroupCache& subgroups_;
  Scratch& sums_;
  std::size_t round_bytes_;
  bool has_several_tensors_;
  int rank_;
  std::int64_t rotation_ = 0;

  std::size_t load_ = 0;
  bool needs_call_ = false;
  std::vector<PeerView> sent_;
  std::vector<PeerView> received_;
  std::vector<Tensor> kept_from_;
  std::vector<Tensor> kept_to_;
};

}  // namespace headrace::shard
