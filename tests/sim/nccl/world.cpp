#include "sim/nccl/world.h"

#include <algorithm>

namespace headrace::sim {

template <typename Ready>
bool World::await(Lock& lock, int rank, const Ready& ready) {
  changed_.notify_all();
  changed_.wait(lock, [&] { return aborted_.contains(rank) || ready(); });
  return !aborted_.contains(rank);
}

bool World::add_device(int device) {
  const Lock lock(mutex_);
  return !devices_.insert(device).second;
}

void World::ask_for(Connection connection, int rank) {
  const Lock lock(mutex_);
  askers_[connection].insert(rank);
}

bool World::has(Connection connection) {
  if (!connects_at_first_use) connection = membership;
  const Lock lock(mutex_);
  const auto [from, to] = connection;
  const std::set<int>& askers = askers_[connection];
  return from < 0 ? std::ssize(askers) == size : askers.contains(from) && askers.contains(to);
}

void World::abort(int rank) {
  const Lock lock(mutex_);
  aborted_.insert(rank);
  changed_.notify_all();
}

std::optional<std::vector<Payload>> World::meet(int rank, std::span<const std::byte> brought) {
  Lock lock(mutex_);
  const std::uint64_t number = rounds_begun_[rank]++;
  Round& round = rounds_[number];
  round.brought[rank] = payload_of(rank, brought);
  const auto all_fit = [&] {
    const auto fits = [&](const auto& each) { return each.second.size() == brought.size(); };
    return std::ranges::count_if(round.brought, fits) == size;
  };
  std::optional<std::vector<Payload>> all;
  if (await(lock, rank, all_fit)) {
    all.emplace();
    for (const auto& [from, payload] : round.brought) all->push_back(payload);
  }
  if (++round.left == size) rounds_.erase(number);
  return all;
}

void World::exchange(int rank, std::span<const Transfer> transfers) {
  Lock lock(mutex_);
  for (const Transfer& each : transfers) {
    if (each.sends) in_flight_[{rank, each.peer}].push_back(payload_of(rank, each.bytes));
  }
  for (const Transfer& each : transfers) {
    if (each.sends) continue;
    auto& way = in_flight_[{each.peer, rank}];
    const auto has_come = [&] { return !way.empty() && way.front().size() == each.bytes.size(); };
    if (!await(lock, rank, has_come)) return;
    std::ranges::copy(way.front(), each.bytes.begin());
    way.pop_front();
  }
  await(lock, rank, [&] {
    return std::ranges::none_of(transfers, [&](const Transfer& each) {
      return each.sends && !in_flight_[{rank, each.peer}].empty();
    });
  });
}

Payload World::payload_of(int rank, std::span<const std::byte> bytes) const {
  if (aborted_.contains(rank)) return Payload(bytes.size(), std::byte{0x5A});
  return {bytes.begin(), bytes.end()};
}

}  // namespace headrace::sim
