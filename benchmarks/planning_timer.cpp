// Times one rank's planning for benchmarks/rows/planning.py.
//
//   planning_timer RANKS TENSORS RANK
//
// For each change of layout it prints the seconds, a tab and a name. No two tensors have one shape,
// so the cache never helps, and the time includes listing every transfer that the rank handles.
#include <chrono>
#include <cstdint>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

#include "shard/plan_cache.h"

namespace hr = headrace;

namespace {

constexpr std::int64_t tensor_parallel = 8;

struct Change {
  const char* name;
  hr::Sharding from;
  hr::Sharding to;
};

hr::Mesh mesh_of(int first, const hr::Dims& shape) {
  std::vector<int> ranks(static_cast<std::size_t>(hr::shard::elements_in(shape)));
  std::iota(ranks.begin(), ranks.end(), first);
  return {shape, ranks};
}

std::vector<Change> changes_among(int ranks) {
  const hr::Mesh line = mesh_of(0, {ranks});
  const hr::Mesh grid = mesh_of(0, {ranks / tensor_parallel, tensor_parallel});
  const hr::Dims half{ranks / 2 / tensor_parallel, tensor_parallel};
  const hr::Shard rows{0};
  const hr::Shard columns{1};
  return {{"Shard(0) to Shard(1)", {line, {rows}}, {line, {columns}}},
          {"Shard(0) to Replicate", {line, {rows}}, {line, {hr::Replicate()}}},
          {"Partial to Shard(0)", {line, {hr::Partial()}}, {line, {rows}}},
          {"HSDP to FSDP", {grid, {hr::Replicate(), rows}}, {line, {rows}}},
          {"FSDP and TP to TP on other ranks",
           {mesh_of(0, half), {hr::Shard{0, tensor_parallel}, rows}},
           {mesh_of(ranks / 2, half), {hr::Replicate(), columns}}}};
}

std::int64_t elements_handled(const hr::shard::ReshardPlan& plan) {
  std::int64_t elements = 0;
  const auto list = [&](const hr::shard::SendRecvPlan& send_recv) {
    const auto count = [&](const hr::shard::Transfer& transfer) {
      elements += transfer.elements.size();
    };
    send_recv.each_send(0, count);
    send_recv.each_receive(0, count);
  };
  if (plan.send_recv) list(*plan.send_recv);
  for (std::int64_t index = 0; index < plan.chunk_count(); ++index)
    list(plan.reduction_chunk(index).send_recv);
  return elements;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: planning_timer RANKS TENSORS RANK\n";
    return 2;
  }
  const int ranks = std::stoi(argv[1]);
  const std::int64_t tensors = std::stoll(argv[2]);
  for (const auto& [name, from, to] : changes_among(ranks)) {
    const auto start = std::chrono::steady_clock::now();
    hr::shard::PlanCache plans(std::stoi(argv[3]));
    std::int64_t elements = 0;
    for (std::int64_t i = 0; i < tensors; ++i) {
      // Just under two rows and columns for each rank, so nearly all hold some of both.
      const hr::Dims shape{(2 * ranks) - 1 - (i % 32), (2 * ranks) - 1 - (i / 32)};
      const hr::shard::ReshardSpec spec{hr::DType::bf16, shape, from, to, 64 << 20};
      spec.check();
      elements += elements_handled(*plans.plan_for(spec));
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    if (elements == 0) {
      std::cerr << "the rank has no part in " << name << '\n';
      return 1;
    }
    std::cout << elapsed.count() << '\t' << name << '\n';
  }
}
