// This file declares how ranks find each other, and how they open a device's collective library.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "headrace/device.h"
#include "headrace/engine.h"

namespace headrace {

// A rendezvous is a key-value store that all ranks can reach. It comes from the launcher: use the
// one in mpi.h, or implement it on your own store. A group calls it from any thread, but only
// during set-up, a long wait or a failure.
class Rendezvous {
 public:
  Rendezvous() = default;
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;
  virtual ~Rendezvous() = default;

  // Sets or replaces a value for all ranks to read. Only one rank ever posts under a given key.
  virtual void post(const std::string& key, const std::string& value) = 0;
  // Returns the latest value that has arrived for `key`, without waiting for one.
  virtual std::optional<std::string> read(const std::string& key) = 0;

  // Returns a host engine that works across machines, or null if there is none. Each of `ranks`
  // calls this with the same `name`, which is unique to the group. It may block until all have
  // called it.
  virtual std::unique_ptr<Engine> network(std::span<const int> /*ranks*/,
                                          const std::string& /*name*/) {
    return nullptr;
  }
};

// Opens engines on a vendor's collective library, such as NCCL.
class EngineFactory {
 public:
  EngineFactory() = default;
  EngineFactory(const EngineFactory&) = delete;
  EngineFactory& operator=(const EngineFactory&) = delete;
  virtual ~EngineFactory() = default;

  // Returns an identifier of at most 1 KiB, which one rank sends to the others so that they can all
  // `open` the same engine. It throws if the library is not installed.
  virtual std::string unique_id(Device device) = 0;
  // Opens this rank's engine. It blocks until every rank has called it, and polls `context`
  // meanwhile.
  virtual std::unique_ptr<Engine> open(Device device, const std::string& unique_id, int rank,
                                       int size, CallContext& context) = 0;
};

// Makes `factory` open the engines for one back end's tensors. A group that has already used such
// tensors keeps its engines.
void register_engine_factory(std::string_view backend, std::shared_ptr<EngineFactory> factory);

}  // namespace headrace
