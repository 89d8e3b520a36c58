// How ranks find each other. It comes from the launcher: see mpi.h, or implement it on a key-value
// store.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "headrace/device.h"
#include "headrace/engine.h"

namespace headrace {

// Called from any thread, and only while a group is being formed or is in trouble.
class Rendezvous {
 public:
  Rendezvous() = default;
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;
  virtual ~Rendezvous() = default;

  // Sets or replaces a value for all ranks to read. Only one rank ever posts under a given key.
  virtual void post(const std::string& key, const std::string& value) = 0;
  // The latest value that has arrived, without waiting for one.
  virtual std::optional<std::string> read(const std::string& key) = 0;

  // A host engine that reaches across machines, or null if there is none. Each of `ranks` asks for
  // it, with the same `name`, which no other group has. May block until all have.
  virtual std::unique_ptr<Engine> network(std::span<const int> /*ranks*/,
                                          const std::string& /*name*/) {
    return nullptr;
  }
};

// A vendor's collective library.
class EngineFactory {
 public:
  EngineFactory() = default;
  EngineFactory(const EngineFactory&) = delete;
  EngineFactory& operator=(const EngineFactory&) = delete;
  virtual ~EngineFactory() = default;

  // What one rank hands to the others so that they can all `open` one engine: at most 1 KiB. Throws
  // if the library is not there.
  virtual std::string unique_id(Device device) = 0;
  // Blocks until every rank has called it, asking `caller` meanwhile.
  virtual std::unique_ptr<Engine> open(Device device, const std::string& unique_id, int rank,
                                       int size, CallContext& context) = 0;
};

// Makes `fabric` carry the tensors of one back end, in groups that have not carried any yet.
void register_engine_factory(std::string_view backend, std::shared_ptr<EngineFactory> factory);

}  // namespace headrace
