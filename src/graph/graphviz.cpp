#include <string>
#include <string_view>

#include "base/errors.h"
#include "graph/schedule.h"

namespace headrace::graph {
namespace {

// Quotes text as a Graphviz label, in which both backslash escapes and HTML entities have a
// meaning.
std::string label(std::string_view words) {
  std::string quoted = "label=\"";
  for (const char each : words) {
    if (each == '"' || each == '\\') {
      quoted += {'\\', each};
    } else if (each == '&') {
      quoted += "&amp;";
    } else if (each == '\n') {
      quoted += "\\n";
    } else {
      quoted += static_cast<unsigned char>(each) < ' ' ? ' ' : each;
    }
  }
  return quoted + '"';
}

}  // namespace

std::string graphviz_of(const Schedule& schedule) {
  const StreamAssignment& assignment = schedule.assignment;
  std::string out = "digraph program {\n  node [shape=box, style=rounded];\n";
  for (std::size_t i = 0; i < assignment.streams.size(); ++i) {
    const StreamAssignment::LogicalStream& stream = assignment.streams[i];
    std::string title = stream.named_stream ? schedule.stream_names[i] : text("stream ", i);
    if (!stream.named_stream && stream.priority != 0) title += text(", priority ", stream.priority);
    out += text("  subgraph cluster_", i, " {\n    ", label(title), ";\n");
    for (const OpIndex step : stream.steps) {
      out += text("    op", step, " [", label(schedule.name_of(step)), "];\n");
    }
    for (std::size_t place = 1; place < stream.steps.size(); ++place) {
      out += text("    op", stream.steps[place - 1], " -> op", stream.steps[place], ";\n");
    }
    out += "  }\n";
  }
  for (OpIndex step = 0; step < assignment.steps.size(); ++step) {
    for (const OpIndex awaited : assignment.steps[step].waits) {
      out += text("  op", awaited, " -> op", step, " [style=dashed];\n");
    }
  }
  return out + "}\n";
}

}  // namespace headrace::graph
