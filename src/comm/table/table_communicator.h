// This file manages the life of one communicator of a plug-in's collective library.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "headrace/collectives.h"
#include "headrace/engine.h"
#include "headrace/tensor.h"

namespace headrace {

// Throws the table's last error unless `status` is HR_OK.
void check_call(const hr_collectives& table, Device device, hr_status status);

// Owns one rank's communicator from a table of collectives, and serializes the calls on it. The
// communicator is released in the background, on an abort or when its last owner is gone.
class TableCommunicator {
 public:
  // Opens a communicator. It blocks until all ranks have joined, and polls `context` meanwhile.
  static std::shared_ptr<TableCommunicator> open(const hr_collectives& table, Device device,
                                                 const std::string& unique_id, int rank, int size,
                                                 CallContext& context);

  TableCommunicator(const hr_collectives& of, Device on, int as, int among)
      : table(of), device(on), rank(as), size(among) {}
  TableCommunicator(const TableCommunicator&) = delete;
  TableCommunicator& operator=(const TableCommunicator&) = delete;
  ~TableCommunicator() { release(); }

  const hr_collectives table;
  const Device device;
  const int rank;
  const int size;

  template <typename Entry, typename... Arguments>
  void call(Entry entry, Arguments... arguments) const {
    const std::scoped_lock lock(held_->mutex);
    throw_if_aborted();
    check_call(table, device, entry(device.index(), held_->handle, arguments...));
  }

  // Keeps memory that queued calls use until the communicator is released, because freeing it may
  // wait for the device.
  void keep(Tensor tensor) const;
  void check() const;
  void abort(const std::exception_ptr& cause) noexcept;

 private:
  struct Held {
    std::mutex mutex;
    hr_communicator handle = nullptr;
    bool is_open = false;
    std::vector<Tensor> kept;
  };

  void mark_aborted(const std::exception_ptr& cause) noexcept;
  void throw_if_aborted() const;
  void release() const noexcept;

  std::shared_ptr<Held> held_ = std::make_shared<Held>();
  std::exception_ptr cause_;  // It is set before `aborted_`.
  std::atomic<bool> aborted_ = false;
};

}  // namespace headrace
