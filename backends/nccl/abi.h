// This file declares the part of the NCCL and RCCL ABI that the engine uses, so that it builds
// without their headers. Where nccl.h is installed, tests/sim/nccl/abi_check.cpp compares every
// declaration with it.
#pragma once

#include <array>
#include <climits>
#include <cstddef>

namespace headrace::nccl {

using Result = int;
using Handle = void*;  // This is a communicator or a stream.

namespace result {
inline constexpr Result success = 0;
inline constexpr Result in_progress = 7;
}  // namespace result

// NOLINTBEGIN(performance-enum-size): they are passed as the vendor's enums are
enum class Type : int { i8, u8, i32, u32, i64, u64, f16, f32, f64, bf16 };
enum class Operator : int { sum, product, max, min, average };
// NOLINTEND(performance-enum-size)

struct UniqueId {
  std::array<char, 128> bytes{};
};

// Versions are written as 10000 * major + 100 * minor + patch.
inline constexpr int oldest_version = 21800;

// Mirrors ncclConfig_t of the oldest supported version. The library gives later members their
// defaults.
struct Config {
  static constexpr int unset = INT_MIN;

  std::size_t size = sizeof(Config);
  unsigned magic = 0xCAFEBEEF;
  unsigned version = oldest_version;
  int blocking = unset;
  int cluster_size = unset;
  int fewest_blocks = unset;
  int most_blocks = unset;
  const char* network = nullptr;
  int split_share = unset;
  int traffic_class = unset;  // This is padding in 2.18, and a member in later versions.
};

// These functions return the text of a result and of the last failure.
using GetErrorString = const char*(Result);
using GetLastError = const char*(Handle);

// Lists every NCCL function that returns a result: its name without "nccl", and its parameter
// types.
#define HEADRACE_NCCL_CALLS(X)                                                      \
  X(GetVersion, int*)                                                               \
  X(GetUniqueId, UniqueId*)                                                         \
  X(CommInitRankConfig, Handle*, int, UniqueId, int, Config*)                       \
  X(CommGetAsyncError, Handle, Result*)                                             \
  X(CommFinalize, Handle)                                                           \
  X(CommDestroy, Handle)                                                            \
  X(CommAbort, Handle)                                                              \
  X(GroupStart)                                                                     \
  X(GroupEnd)                                                                       \
  X(AllReduce, const void*, void*, std::size_t, Type, Operator, Handle, Handle)     \
  X(Reduce, const void*, void*, std::size_t, Type, Operator, int, Handle, Handle)   \
  X(ReduceScatter, const void*, void*, std::size_t, Type, Operator, Handle, Handle) \
  X(Broadcast, const void*, void*, std::size_t, Type, int, Handle, Handle)          \
  X(AllGather, const void*, void*, std::size_t, Type, Handle, Handle)               \
  X(Send, const void*, std::size_t, Type, int, Handle, Handle)                      \
  X(Recv, void*, std::size_t, Type, int, Handle, Handle)

}  // namespace headrace::nccl
