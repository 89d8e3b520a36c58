#include "offload/link_rate.h"

#include <algorithm>
#include <chrono>

#include "transfer/copy_request.h"

namespace headrace {

double measure_link_rate(const Tensor& pinned, const Tensor& source) {
  using Clock = std::chrono::steady_clock;
  constexpr int tries = 3;
  const auto request = CopyRequest::copy({&pinned, 1}, {&source, 1});
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int i = 0; i < tries; ++i) {
    const auto begin = Clock::now();
    request.start({}).wait();
    best = std::min<std::chrono::duration<double>>(best, Clock::now() - begin);
  }
  return static_cast<double>(source.bytes()) / best.count();
}

}  // namespace headrace
