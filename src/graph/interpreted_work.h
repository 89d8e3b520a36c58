// Work that runs in an interpreter, such as a Python function.
#pragma once

#include <functional>
#include <memory>

#include "headrace/stream.h"

namespace headrace::graph {

// A `Program::Work` that needs an interpreter's lock, and state of its own on the calling thread.
// Both cost more than a short operation does. So a host runner recognizes this type, and lets the
// steps that one thread runs in a row share a session.
struct InterpretedWork {
  class Session {
   public:
    Session() = default;
    Session(const Session&) = delete;
    Session& operator=(const Session&) = delete;
    virtual ~Session() = default;

    // Gives up the lock until the next call, so that the thread may block or do other work.
    virtual void pause() noexcept = 0;
  };

  // Every interpreted step of a program must accept the sessions that any of them opens.
  std::unique_ptr<Session> (*open)();
  std::function<void(Session&, const Stream&)> call;

  void operator()(const Stream& stream) const { call(*open(), stream); }
};

}  // namespace headrace::graph
