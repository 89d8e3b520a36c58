#include "sim/core/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <iterator>
#include <new>
#include <utility>

#include "sim/control.h"
#include "sim/core/rules.h"

namespace headrace::sim {
namespace {

using Kind = Region::Kind;

constexpr std::size_t largest_allocation = std::size_t{16} << 30;
constexpr std::align_val_t alignment{256};
// New memory holds rubbish, as far as writing that is cheap.
constexpr std::size_t poisoned_bytes = 1 << 20;

}  // namespace

std::byte* Claims::add(std::uintptr_t address, std::size_t bytes) {
  const bool moved = address >= moved_by;
  address %= moved_by;
  const bool again =
      !regions_.empty() && address - regions_.back()->address < regions_.back()->bytes;
  if (!again) {
    auto found = the<Memory>().find(address);
    if (!found && by_ == By::kernel) {
      refuse(Refusal::invalid_value, "a kernel touches memory that is pageable or freed");
    }
    if (!found) {
      pageable_ = true;
      return reinterpret_cast<std::byte*>(address);
    }
    regions_.push_back(std::move(found));
  }
  const Region& region = *regions_.back();
  if (bytes > region.bytes - (address - region.address)) {
    refuse(Refusal::invalid_value, "work runs past the end of an allocation or registration");
  }
  if (region.kind == Kind::device && region.device != device_) {
    refuse(Refusal::invalid_value, "work touches the memory of another device");
  }
  if (region.kind == Kind::registered && by_ == By::kernel &&
      moved != the<Memory>().moves_registered()) {
    refuse(Refusal::invalid_value, "a kernel uses the wrong address of registered memory");
  }
  return region.storage + (address - region.address);
}

std::uintptr_t Memory::allocate(Kind kind, int device, std::size_t bytes) {
  if (bytes == 0) throw Refusal(Refusal::invalid_value);
  if (bytes > largest_allocation) throw Refusal(Refusal::out_of_memory);
  if (kind == Kind::device && device_limit_ != SIZE_MAX && device_bytes() + bytes > device_limit_) {
    throw Refusal(Refusal::out_of_memory);
  }
  auto* storage = static_cast<std::byte*>(operator new(bytes, alignment));
  std::memset(storage, 0xCD, std::min(bytes, poisoned_bytes));
  void* seen = storage;
  if (kind == Kind::device) {
    seen = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  }
  if (seen == MAP_FAILED) {
    operator delete(storage, alignment);
    throw Refusal(Refusal::out_of_memory);
  }
  const auto address = reinterpret_cast<std::uintptr_t>(seen);
  const std::scoped_lock lock(mutex_);
  regions_[address] = std::make_shared<Region>(Region{kind, device, address, bytes, storage});
  return address;
}

void Memory::pin(void* data, std::size_t bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  if (data == nullptr || bytes == 0) throw Refusal(Refusal::invalid_value);
  const std::scoped_lock lock(mutex_);
  const auto next = regions_.lower_bound(address);
  if (holder_of(address) != nullptr || (next != regions_.end() && next->first < address + bytes)) {
    refuse(Refusal::already_pinned, "memory is pinned twice, or was unmapped while pinned");
  }
  regions_[address] = std::make_shared<Region>(
      Region{Kind::registered, 0, address, bytes, static_cast<std::byte*>(data)});
}

void Memory::release(Kind kind, std::uintptr_t address) {
  const std::scoped_lock lock(mutex_);
  const auto found = regions_.find(address);
  if (found == regions_.end() || found->second->kind != kind) {
    refuse(kind == Kind::registered ? Refusal::not_pinned : Refusal::invalid_value,
           "memory is freed or unpinned by an address that is not its start");
  }
  if (found->second.use_count() > 1) {
    refuse(Refusal::invalid_value, "memory is freed or unpinned with work in flight");
  }
  const auto region = std::move(regions_.extract(found).mapped());
  if (kind != Kind::registered) operator delete(region->storage, alignment);
  if (kind == Kind::device && munmap(reinterpret_cast<void*>(address), region->bytes) != 0) {
    throw Refusal(Refusal::invalid_value);
  }
}

void Memory::release_to_pool(std::uintptr_t address) {
  pooled_bytes_ += describe(address).bytes;
  release(Kind::device, address);
}

std::shared_ptr<const Region> Memory::find(std::uintptr_t address) {
  const std::scoped_lock lock(mutex_);
  const auto* holder = holder_of(address);
  return holder == nullptr ? nullptr : *holder;
}

Region Memory::describe(std::uintptr_t address) {
  const std::scoped_lock lock(mutex_);
  const auto* holder = holder_of(address);
  return holder == nullptr ? Region{} : **holder;
}

std::size_t Memory::device_bytes() {
  const std::scoped_lock lock(mutex_);
  std::size_t total = pooled_bytes_;
  for (const auto& [address, region] : regions_) {
    if (region->kind == Kind::device) total += region->bytes;
  }
  return total;
}

const std::shared_ptr<const Region>* Memory::holder_of(std::uintptr_t address) const {
  const auto next = regions_.upper_bound(address);
  if (next == regions_.begin()) return nullptr;
  const auto& region = std::prev(next)->second;
  return address - region->address < region->bytes ? &region : nullptr;
}

extern "C" void hr_sim_limit_device_bytes(uint64_t bytes) {
  the<Memory>().limit_device_bytes(bytes);
}

extern "C" uint64_t hr_sim_device_bytes() { return the<Memory>().device_bytes(); }

}  // namespace headrace::sim
