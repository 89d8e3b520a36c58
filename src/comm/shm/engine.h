// This file is the entry point of the shared-memory engine.
#pragma once

#include <memory>

#include "comm/common/members.h"
#include "comm/shm/segment.h"
#include "headrace/engine.h"

namespace headrace::shm {

// Returns the engine for ranks on one machine. It checks call signatures, and supports every
// reduction.
std::unique_ptr<Engine> make_engine(std::unique_ptr<Segment> segment, Members members);

}  // namespace headrace::shm
