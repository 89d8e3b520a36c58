// The ObjectClient that calls obstore, through headrace._base._object_client.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <cerrno>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <utility>

#include "../bindings.h"
#include "base/errors.h"
#include "base/process.h"
#include "storage/object/object_storage.h"

namespace headrace::python {
namespace {

// The members of ObjectInfo.
using InfoFields = std::tuple<std::uint64_t, std::int64_t, std::string, std::string, bool>;

// Counts the requests in flight. The interpreter kills a thread that asks for the GIL once it has
// begun to shut down, so none may start or still run then.
class RequestGate {
 public:
  bool enter() {
    const std::scoped_lock lock(mutex_);
    inside_ += is_closed_ ? 0 : 1;
    return !is_closed_;
  }

  void leave() {
    const std::scoped_lock lock(mutex_);
    if (--inside_ == 0) empty_.notify_all();
  }

  void close() {
    std::unique_lock lock(mutex_);
    is_closed_ = true;
    empty_.wait(lock, [this] { return inside_ == 0; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable empty_;
  int inside_ = 0;
  bool is_closed_ = false;
};

ObjectInfo info_of(nb::handle fields) {
  return std::make_from_tuple<ObjectInfo>(nb::cast<InfoFields>(fields));
}

// Returns an array that borrows the piece's bytes, and drops their owner when it is freed.
nb::object array_of(UploadPiece piece) {
  using Owner = std::shared_ptr<const void>;
  const nb::capsule owner(new Owner(std::move(piece.owner)),
                          [](void* each) noexcept { delete static_cast<Owner*>(each); });
  return nb::ndarray<nb::numpy, const std::uint8_t, nb::ndim<1>>(piece.bytes.data(),
                                                                 {piece.bytes.size()}, owner)
      .cast();
}

void pass_bytes(nb::handle data, const ObjectClient::Sink& take) {
  Py_buffer view;
  if (PyObject_GetBuffer(data.ptr(), &view, PyBUF_SIMPLE) != 0) throw nb::python_error();
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> held(&view, PyBuffer_Release);
  const nb::gil_scoped_release released;
  take({static_cast<const char*>(view.buf), static_cast<std::size_t>(view.len)});
}

class PythonClient final : public ObjectClient {
 public:
  explicit PythonClient(std::string bucket) : bucket_(std::move(bucket)) {}

  std::optional<ObjectInfo> get(const std::string& key, std::uint64_t offset, std::size_t bytes,
                                const Sink& take) const override {
    std::optional<ObjectInfo> info;
    request("read", key, [&](nb::handle client) {
      const nb::object found = client.attr("get")(key, offset, bytes);
      if (found.is_none()) return;
      info = info_of(found[0]);
      pass_bytes(found[1], take);
    });
    return info;
  }

  ObjectListing list(const std::string& prefix) const override {
    ObjectListing listing;
    request("list", prefix, [&](nb::handle client) {
      const nb::object found = client.attr("list")(prefix);
      for (const auto [name, info] : nb::cast<nb::dict>(found[0]))
        listing.files.emplace(nb::cast<std::string>(name), info_of(info));
      for (const nb::handle name : found[1]) listing.folders.insert(nb::cast<std::string>(name));
    });
    return listing;
  }

  ObjectInfo put(const std::string& key, std::string_view content,
                 const std::optional<std::string>& version) const override {
    ObjectInfo info;
    request("write", key, [&](nb::handle client) {
      info = info_of(client.attr("put")(key, nb::bytes(content.data(), content.size()), version));
    });
    return info;
  }

  ObjectInfo upload(const std::string& key, std::uint64_t bytes, std::size_t part_bytes,
                    const Source& next) const override {
    ObjectInfo info;
    request("write", key, [&](nb::handle client) {
      const nb::object next_array = nb::cpp_function([&next]() -> nb::object {
        std::optional<UploadPiece> piece;
        {
          const nb::gil_scoped_release released;
          piece = next();
        }
        return piece ? array_of(std::move(*piece)) : nb::none();
      });
      info = info_of(client.attr("upload")(key, bytes, part_bytes, next_array));
    });
    return info;
  }

  bool copy(const std::string& from, const std::string& to) const override {
    bool copied = false;
    request("copy", from,
            [&](nb::handle client) { copied = nb::cast<bool>(client.attr("copy")(from, to)); });
    return copied;
  }

  void remove(std::span<const std::string> keys) const override {
    request("delete", keys.front(), [&](nb::handle client) {
      client.attr("remove")(std::vector(keys.begin(), keys.end()));
    });
  }

  void let_others_run(const std::function<void()>& wait) const override {
    if (Py_IsInitialized() == 0 || PyGILState_Check() == 0) return wait();
    const nb::gil_scoped_release released;
    wait();
  }

  void allow_interrupt() const override {
    if (Py_IsInitialized() == 0) return;
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }

 private:
  void request(const char* action, const std::string& key,
               const std::function<void(nb::handle)>& call) const {
    const auto failure = [&](const std::string& why, int code) {
      return Error(Kind::storage,
                   text("cannot ", action, " ", bucket_, key.empty() ? "" : "/", key, ": ", why),
                   code);
    };
    auto& gate = per_process<RequestGate>();
    if (!gate.enter()) throw failure("Python is shutting down", EREMOTEIO);
    const std::unique_ptr<RequestGate, void (*)(RequestGate*)> inside(
        &gate, [](RequestGate* entered) { entered->leave(); });
    const nb::gil_scoped_acquire gil;
    const nb::module_ module = nb::module_::import_("headrace._base._object_client");
    try {
      nb::object client = module.attr("client_of")(bucket_);
      if (const std::atomic<bool>* const flag = is_abandoned; flag != nullptr || !is_our_thread()) {
        client = module.attr("InterruptibleClient")(
            client, nb::cpp_function([flag] { return flag != nullptr && *flag; }));
      }
      call(client);
    } catch (nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;  // such as Ctrl-C
      const auto [code, why] =
          nb::cast<std::tuple<int, std::string>>(module.attr("explain")(error.value()));
      throw failure(why, code);
    }
  }

  const std::string bucket_;
};

void end_at_second_interrupt() {
  struct sigaction action{};
  action.sa_handler = [](int) {
    constexpr std::string_view notice =
        "headrace: the process is finishing its requests to an object store. Press Ctrl-C again to "
        "end it now. That keeps the committed steps, and abandons a save or a copy in flight.\n";
    const int earlier = errno;
    std::ignore = write(STDERR_FILENO, notice.data(), notice.size());
    errno = earlier;
  };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  if (sigaction(SIGINT, &action, nullptr) != 0) fail(Kind::invalid, "cannot handle SIGINT");
}

}  // namespace

void bind_object_client(nb::module_& module) {
  use_object_clients([](const std::string& bucket) -> std::unique_ptr<ObjectClient> {
    return std::make_unique<PythonClient>(bucket);
  });
  module.def("end_at_second_interrupt", &end_at_second_interrupt);
  module.def(
      "close_object_stores",
      [] {
        release_object_locks();
        per_process<RequestGate>().close();
      },
      WithoutGil());
}

}  // namespace headrace::python
