#include "comm/shm/futex_event.h"

#include <linux/futex.h>
#include <sys/syscall.h>

#include <climits>
#include <ctime>

#include "comm/shm/system_call.h"

namespace headrace::shm {

void FutexEvent::sleep(std::chrono::nanoseconds longest) {
  const auto seconds = duration_cast<std::chrono::seconds>(longest);
  const timespec timeout{seconds.count(), (longest - seconds).count()};
  const long result = syscall(SYS_futex, &armed_, FUTEX_WAIT, 1, &timeout);
  if (errno != EAGAIN && errno != EINTR && errno != ETIMEDOUT) checked(result, "sleep on a futex");
}

void FutexEvent::wake_all() {
  if (armed_.exchange(0) != 0)
    checked(syscall(SYS_futex, &armed_, FUTEX_WAKE, INT_MAX), "wake a futex");
}

}  // namespace headrace::shm
