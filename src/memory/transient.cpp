#include "memory/transient.h"

#include <cstdint>
#include <memory>
#include <tuple>

#include "base/process.h"
#include "headrace/memory.h"

namespace headrace {

Tensor transient_bytes(std::size_t bytes, const Stream& stream) {
  const Device device = stream.device();
  const hr_backend& table = device.backend();
  const Dims shape{static_cast<std::int64_t>(bytes)};
  if (bytes == 0 || table.allocate_on == nullptr) return empty(DType::u8, shape, device);

  // Freeing needs a synchronization, which costs nothing on a stream that has no other work.
  const Stream idle(device);
  void* data = nullptr;
  const hr_status status = table.allocate_on(device.index(), stream.handle(), bytes, &data);
  if (status == HR_UNAVAILABLE) return empty(DType::u8, shape, device);
  device.check(status);
  const auto deallocate = [&table, index = device.index(), idle,
                           owner_process = OwnerProcess()](void* taken) {
    // A failure here means that the device is lost, which the next call on it reports.
    if (owner_process.inherited() || table.deallocate_on(index, idle.handle(), taken) != HR_OK)
      return;
    std::ignore = table.stream_synchronize(index, idle.handle());
  };
  return Tensor::over(data, DType::u8, shape, device, std::shared_ptr<void>(data, deallocate));
}

}  // namespace headrace
