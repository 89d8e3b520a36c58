// Access to the fields of PyTorch's c10::StorageImpl. PyTorch has no public way to keep a storage's
// memory through a resize, or to hear of a write, and this module does not link to it.
// headrace/torch/_storage.py finds the fields at run time.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "../bindings.h"
#include "base/process.h"

namespace headrace::python {

using StorageCallback = void (*)(void*);

// Offsets in bytes. The last two are 0 where PyTorch has no materializer.
struct StorageOffsets {
  std::size_t data;
  std::size_t deleter;
  std::size_t context;
  std::size_t bytes;
  std::size_t materializer;
  std::size_t checks_writes;
};

// Points to a storage that someone else keeps alive.
class TorchStorage {
 public:
  // `storage` is a torch.UntypedStorage.
  TorchStorage(nb::handle storage, const StorageOffsets& offsets)
      : TorchStorage(address_of(storage), offsets) {}
  TorchStorage(std::byte* address, const StorageOffsets& offsets)
      : offsets_(offsets), address_(address) {}

  [[nodiscard]] void* address() const noexcept { return address_; }
  [[nodiscard]] auto data() const noexcept { return field<void*>(offsets_.data); }
  [[nodiscard]] std::size_t bytes() const noexcept { return field<std::size_t>(offsets_.bytes); }
  // PyTorch frees the memory by calling the deleter on the context, unless the context is null.
  [[nodiscard]] auto deleter() const noexcept { return field<StorageCallback>(offsets_.deleter); }
  [[nodiscard]] auto context() const noexcept { return field<void*>(offsets_.context); }
  // If `checks_writes` is set, PyTorch calls the materializer with the storage's address before it
  // gives out a writable pointer, and then sets the materializer to null.
  [[nodiscard]] auto materializer() const noexcept {
    return field<StorageCallback>(offsets_.materializer);
  }
  [[nodiscard]] auto checks_writes() const noexcept { return field<bool>(offsets_.checks_writes); }

  // Returns the address just past the storage's memory.
  [[nodiscard]] std::uintptr_t end() const noexcept {
    return reinterpret_cast<std::uintptr_t>(data().load()) + bytes();
  }
  // Returns false if the storage is certainly neither a lazy clone nor guarded.
  [[nodiscard]] bool may_act_on_write() const noexcept {
    return offsets_.materializer != 0 ? materializer() != nullptr : context() != data().load();
  }
  // Throws unless the storage has all of the tensor's bytes.
  void check_has(const Tensor& tensor) const;

 private:
  static std::byte* address_of(nb::handle storage) {
    static const nb::handle name = PyUnicode_InternFromString("_cdata");
    return reinterpret_cast<std::byte*>(nb::cast<std::uintptr_t>(nb::getattr(storage, name)));
  }

  template <typename T>
  [[nodiscard]] std::atomic_ref<T> field(std::size_t offset) const noexcept {
    return std::atomic_ref(*reinterpret_cast<T*>(address_ + offset));
  }

  StorageOffsets offsets_;
  std::byte* address_;
};

// Sets a field only if it has the expected value, since PyTorch may change it on another thread.
template <typename T>
bool replace_field(std::atomic_ref<T> field, std::type_identity_t<T> expected,
                   std::type_identity_t<T> value) noexcept {
  return field.compare_exchange_strong(expected, value);
}

// Keeps the memory that some storages have now. They may be resized or moved to shared memory
// meanwhile, and their old memory is then freed on release. Every method needs the GIL.
class StorageHolds {
 public:
  // Returns the holds of `views`, which releasing their `owners` releases.
  static StorageHolds& of(Views& views);

  // Throws unless the storage has all of the tensor's bytes.
  void add(nb::handle object, const StorageOffsets& offsets, const Tensor& tensor);
  void release(bool devices_only) noexcept;
  // Whether a storage took other memory before its release. One that was only freed does not count.
  [[nodiscard]] bool has_moved() const noexcept;

 private:
  struct Held {
    TorchStorage storage;
    void* data;
    void* context;
    bool on_host;

    [[nodiscard]] bool has_moved() const noexcept;
  };

  static void let_go(const Held& held) noexcept;

  OwnerProcess owner_process_;
  std::vector<nb::object> storages_;
  std::vector<Held> held_;
  bool moved_ = false;
};

class StorageGuard;

// The write guards of one save. Any thread may destroy this, while the storages still live.
class StorageGuards {
 public:
  StorageGuards() = default;
  StorageGuards(const StorageGuards&) = delete;
  StorageGuards& operator=(const StorageGuards&) = delete;
  ~StorageGuards();

  // Gives false if the storage is shared, pinned or mapped, or if another guard is in the way.
  bool add(const TorchStorage& storage);
  // Gives the guard of the storage that this host address lies in, or null.
  [[nodiscard]] WriteGuard* find(const void* address) const;

 private:
  OwnerProcess owner_process_;
  std::map<const void*, std::shared_ptr<StorageGuard>, std::greater<>> by_data_;
};

}  // namespace headrace::python
